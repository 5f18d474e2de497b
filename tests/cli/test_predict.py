"""`mnistlm predict`."""

from pathlib import Path

import numpy as np
from PIL import Image

import mnistlm


def test_unreadable_file_does_not_discard_other_results(run_cli, trained_run_directory, mnist):
    Image.fromarray(~mnist.images[1]).resize((200, 200)).save("zero.png")
    Image.new("L", (50, 50), 255).save("blank.png")
    Path("bad.png").write_text("not an image")
    arguments = "predict", trained_run_directory
    bad, zero, blank = run_cli.json(*arguments, "bad.png", "zero.png", "blank.png", status=2)
    assert (bad["source"], bad["label"]) == ("bad.png", None)
    assert bad["error"]
    assert (zero["source"], zero["label"]) == ("zero.png", "0")
    assert len(zero["scores"]) == 10
    assert (blank["source"], blank["label"]) == ("blank.png", None)
    assert blank["blank"]
    assert "█" in run_cli(*arguments, "zero.png", "--show").stdout
    assert "also an input" in run_cli(*arguments, "zero.png", "--csv", "zero.png", status=2).stderr


def test_kaggle_option_writes_a_submission(run_cli, trained_run_directory, mnist):
    header = ",".join(f"pixel{index}" for index in range(784))
    rows = mnist.images[[1, 3]].reshape(2, -1)
    np.savetxt("test.csv", rows, "%d", ",", header=header, comments="")
    run_cli("predict", trained_run_directory, "test.csv", "--kaggle", "out.csv")
    assert Path("out.csv").read_text() == "ImageId,Label\n1,0\n2,1\n"


def test_min_score_marks_doubtful_rows_in_every_output(run_cli, trained_run_directory, mnist):
    images = np.concatenate([mnist.images[:40], np.zeros((1, 28, 28), np.uint8)])
    np.save("x.npy", images)
    prediction = mnistlm.load(trained_run_directory).predict(images)
    median_score = float(np.median(prediction.scores[:40].max(axis=1)))
    expected = prediction.with_min_score(median_score).doubtful.tolist()

    arguments = "predict", trained_run_directory, "x.npy", "--min-score", median_score
    rows = run_cli.json(*arguments, "--csv", "out.csv")
    assert [row.get("doubtful", False) for row in rows] == expected
    assert Path("out.csv").read_text().count(",,doubtful,0.") == 20
    lines = run_cli(*arguments).stdout.splitlines()
    assert ["doubtful  (" in line for line in lines] == [False] * 21 + [True] * 20

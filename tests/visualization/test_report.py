"""The HTML report, for sequential and branching networks, in grayscale and in color."""

import base64
import io
import re
import shutil
import tracemalloc

import numpy as np
import pytest
from helpers.datasets import get_mnist_samples, write_class_directories
from helpers.random_networks import Problem, make_model, make_net, make_random_tensors
from PIL import Image

import mnistlm
from mnistlm import InputError
from mnistlm.curvature.spectrum import estimate_coarse_density
from mnistlm.datasets import ClassificationSplit
from mnistlm.evaluation.classification import evaluate_classifier
from mnistlm.spec import load_net
from mnistlm.visualization.report.data import ReportData, RunHistory
from mnistlm.visualization.report.diagram import LANE_WIDTH, build_diagram
from mnistlm.visualization.report.figures import TABLE_CELL_SIDE, draw_connection_tables
from mnistlm.visualization.report.page import render_page

BRANCHING_SPEC = {
    "input": {"size": 12, "channels": 3},
    "layers": [
        {"name": "<b>A", "type": "conv", "maps": 3, "kernel": 3, "padding": 1},
        {
            "name": "B",
            "type": "conv",
            "maps": 3,
            "kernel": 3,
            "padding": 1,
            "connect": [[0], [0, 1], [2]],
        },
        {"name": "C", "type": "add", "inputs": ["input", "B"]},
        {"name": "D", "type": "add", "inputs": ["<b>A", "C"]},
        {"type": "global-average-pool"},
        {"type": "dense", "units": 3},
    ],
}


@pytest.fixture
def render_report(tmp_path):
    """A function that takes the arguments of `report`, and returns the page."""

    def render(*models, **options):
        mnistlm.report(*models, out=tmp_path / "page.html", **options)
        return (tmp_path / "page.html").read_text("utf-8")

    return render


def decode_data_url(url):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))


def test_report_starts_with_result_then_curves_then_mistakes(render_report, trained_run_directory):
    page = render_report(trained_run_directory)
    evaluation = mnistlm.load(trained_run_directory).evaluate()
    assert re.findall('<h2 id="(.*?)"', page)[:3] == ["training", "mistakes", "network"]
    assert page.index(f"{evaluation.error_rate:.2%} error") < page.index("<h2")
    mistakes = sorted(evaluation.mistakes, key=lambda mistake: -mistake.score)
    assert re.findall(r"<bdi>sample (\d+)", page) == [str(mistake.index) for mistake in mistakes]
    assert "X.." not in page
    assert "C2: 4 channels to 6, 50% connected" in page


def test_report_labels_training_curvature_as_approximation(render_report, trained_run_directory):
    page = render_report(trained_run_directory)
    assert "LeCun's approximation" in page
    assert "--method gauss-newton" in page


def test_report_of_model_file_omits_curves_of_its_directory(
    render_report, trained_run_directory, digits_npz_path, tmp_path
):
    directory = shutil.copytree(trained_run_directory, tmp_path / "run")
    model_path = shutil.copy(directory / "model.safetensors", directory / "other.safetensors")
    assert 'id="training"' not in render_report(model_path, data=digits_npz_path)


def test_report_omits_parent_directories_of_dataset(render_report, trained_run_directory, tmp_path):
    images, labels = get_mnist_samples(20)
    dataset_directory = tmp_path / "private" / "set"
    write_class_directories(dataset_directory, images, (labels + 1) % 10)
    page = render_report(trained_run_directory, data=dataset_directory)
    assert re.search(r"<bdi>8.0\.png #\d+<", page)
    assert "private" not in page


def test_report_draws_branching_color_model_from_memory(render_report):
    images = np.random.default_rng(0).integers(0, 256, (90, 12, 12, 3), np.uint8)
    data = (images, np.arange(90) % 3)
    model = mnistlm.train(BRANCHING_SPEC, data=data, epochs=2)
    page = render_report(model, data=data, patterns=[2])
    assert "2 epochs" in page
    assert "Sample 2," in page
    assert page.count('class="skip"') == 2
    assert "<b><b>A" not in page
    assert "&lt;b&gt;A" in page
    first_mistake = decode_data_url(re.search(r'class="mistakes">.*?src="(.*?)"', page, re.S)[1])
    assert any(np.array_equal(first_mistake, image) for image in images)


def test_connection_table_is_dark_where_connected():
    (figure,) = draw_connection_tables(load_net(BRANCHING_SPEC))
    cell_centers = slice(TABLE_CELL_SIDE // 2, None, TABLE_CELL_SIDE)
    is_dark = decode_data_url(figure.url)[cell_centers, cell_centers] < 128
    assert is_dark.tolist() == [[True, True, False], [False, True, False], [False, False, True]]


def test_overlapping_skip_connections_get_separate_lanes():
    single_lane_width = build_diagram(load_net("resnet")).width
    assert build_diagram(load_net(BRANCHING_SPEC)).width == single_lane_width + LANE_WIDTH


def test_report_evaluates_quantized_model_in_integers(render_report, trained_run_directory):
    model = mnistlm.load(trained_run_directory).quantize(2)
    page = render_report(model)
    assert "2-bit weights" in page
    assert f"loss {model.evaluate().loss:.4f}" in page


def test_report_of_ctc_model_shows_misread_lines(render_report, mnist, tmp_path):
    line = np.pad(np.hstack(mnist.images[[1, 3, 21]]), 6)
    for name in ("a.png", "b.png"):
        Image.fromarray(~line).save(tmp_path / name)
    manifest = tmp_path / "labels.csv"
    manifest.write_text("file,text\na.png,010\nb.png,777\n")
    page = render_report("reader", data=manifest)
    assert "50.00% error" in page
    assert re.findall("<bdi>(.*?)<", page) == ["b.png #1"]
    with pytest.raises(InputError, match="feature maps"):
        render_report("reader", data=manifest, patterns=[0])


def test_report_command_rejects_sample_index_out_of_range(
    run_cli_subprocess, trained_run_directory, tmp_path
):
    arguments = ["report", trained_run_directory, "--pattern", 500, "--out", "page.html"]
    assert "from 0 to 499, got 500" in run_cli_subprocess(*arguments, status=2).stderr
    assert not list(tmp_path.iterdir())


def test_spectrum_and_page_use_subquadratic_memory_in_class_count():
    class_count = 4000
    layers = [{"type": "dense", "units": 8}, {"type": "dense", "units": class_count}]
    net = make_net({"input": {"size": 4}, "layers": layers})
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (16, 4, 4), np.uint8)
    labels = rng.integers(0, class_count, len(images))
    model = make_model(Problem(net, make_random_tensors(rng, net.masks), images, labels))
    split = ClassificationSplit(images, labels, name="test")
    evaluation = evaluate_classifier(model, split, threads=1)
    tracemalloc.start()
    try:
        spectrum = estimate_coarse_density(model, images, threads=1)
        runs = [RunHistory("model", [])]
        page = render_page(ReportData(model, runs, split, evaluation, [], spectrum))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "too many classes" in page
    assert "Its largest eigenvalue is" in page
    assert peak_bytes < class_count**2 * np.dtype(np.float32).itemsize

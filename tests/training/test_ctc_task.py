"""Training and fine-tuning with the CTC loss."""

import numpy as np
import pytest
from helpers.random_networks import are_weights_identical
from helpers.text_lines import SMALL_CTC_SPEC, render_line, write_line_dataset

import mnistlm
from mnistlm.errors import InputError
from mnistlm.ocr.ctc_recognizer import recognize_lines
from mnistlm.training.callbacks import Epoch


@pytest.fixture(scope="module")
def alphabet():
    """(images, labels) of three printed letters, ten times each."""
    images = np.array(
        [
            render_line(letter, 18 + index % 3).crop((2, 0, 30, 28))
            for letter in "OXT"
            for index in range(10)
        ]
    )
    images[images == 0] = 235  # cropping pads with black
    return images, np.repeat(list("OXT"), 10)


def read_texts(model, texts):
    images = [np.asarray(render_line(text)) for text in texts]
    return [line.text for line in recognize_lines(model, images, 1)]


def test_reader_learns_custom_alphabet_from_characters(alphabet):
    settings = {"strings.per_epoch": 6000, "train.max_step": 0.01, "train.rate": 0.003}
    reader = mnistlm.train(SMALL_CTC_SPEC, data=alphabet, settings=settings, threads=1)
    texts = ["X O T", "T T X O X O O T X X T O", "O"]
    assert read_texts(reader.model, texts) == [text.replace(" ", "") for text in texts]
    assert reader.evaluate(alphabet).errors == reader.outcome.test_errors


def test_ctc_run_is_independent_of_threads_and_resuming(alphabet, tmp_path):
    def interrupt_after_epoch(event):
        if isinstance(event, Epoch):
            raise KeyboardInterrupt

    expected = mnistlm.train(SMALL_CTC_SPEC, data=alphabet, threads=1)
    with pytest.raises(KeyboardInterrupt):
        mnistlm.train(
            SMALL_CTC_SPEC, data=alphabet, threads=3, out=tmp_path, on_event=interrupt_after_epoch
        )
    resumed = mnistlm.train(data=alphabet, threads=2, out=tmp_path, resume=True)
    assert are_weights_identical(expected.tensors, resumed.tensors)


def test_line_labels_are_not_parsed_as_numbers(tmp_path, monkeypatch):
    texts = ["007", "12.00", "1e3", "12", "345", "6,5", "78", "90", "11", "22", "33", "44", "55"]
    monkeypatch.chdir(tmp_path)  # so that the manifest's path has no directory
    dataset = mnistlm.inspect(write_line_dataset(tmp_path, texts).name, "reader")
    labels = [
        "".join(dataset.classes[index] for index in text)
        for text in dataset.train.texts + dataset.test.texts
    ]
    assert sorted(labels) == sorted(texts)
    assert dataset.train.ignored_classes == []


def test_train_names_line_that_is_too_long(tmp_path):
    manifest = write_line_dataset(tmp_path, ["12", "121212" * 9, "21"])
    with pytest.raises(InputError, match=r"1\.png is too long"):
        mnistlm.train(SMALL_CTC_SPEC, data=manifest)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layers.conv2.kernel": [7, 5]}, "one row high"),
        ({"input.deslant": True}, "deslant"),
        ({"layers.conv3.maps": 3}, "expected 4 outputs"),
    ],
)
def test_train_rejects_net_unsuited_to_ctc(alphabet, settings, message):
    with pytest.raises(InputError, match=message):
        mnistlm.train(SMALL_CTC_SPEC, data=alphabet, settings=settings)


def test_finetuning_keeps_unlabeled_punctuation_and_adds_characters(tmp_path):
    texts = [f"{n}.{7 * n % 100:02}{'' if n % 3 else 'K'}" for n in range(10, 40)]
    manifest = write_line_dataset(tmp_path, texts, [text.replace(".", "") for text in texts])
    settings = {"strings.per_epoch": 640, "hessian.patterns": 32}
    reader = mnistlm.train(start_from="reader", data=manifest, epochs=1, settings=settings)
    assert reader.classes == (*"0123456789.,-/?", "K")
    assert reader.model.net.strings.unlabelled == ".,-/?"
    assert read_texts(reader.model, ["81.25"]) == ["81.25"]
    assert reader.evaluate(manifest).patterns == reader.outcome.test_patterns == 3


def test_too_many_characters_are_refused_before_training(tmp_path):
    """The output layer is a convolution, which has at most 4,096 channels with the blank."""
    images = np.zeros((4096, 28, 28), np.uint8)
    images[:, 6:22, 12:16] = 255
    labels = np.array([chr(0x4E00 + index) for index in range(4096)])
    with pytest.raises(InputError, match="4,096 classes exceeds a limit"):
        mnistlm.train("reader", data=(images, labels), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()

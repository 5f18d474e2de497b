"""Line recognition with a CTC model."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.text_lines import SMALL_CTC_SPEC, render_line
from PIL import ImageFont

import mnistlm
from mnistlm.ocr.ctc_recognizer import decode_lines, recognize_lines
from mnistlm.spec import load_net


def test_reader_reads_print_of_any_width_with_character_spans(reader):
    texts = ["12.50", "-37", "3/4", "1,024", "90817263" * 12]
    images = [np.asarray(render_line(text)) for text in texts]
    degenerate_images = [np.full((1, 1), 9, np.uint8), images[0][:3]]
    lines = recognize_lines(reader.model, [*images, *degenerate_images], 2)
    assert [line.text for line in lines[:6]] == [*texts, ""]
    font = ImageFont.load_default(30)
    for index, character in enumerate(lines[4].characters):
        center = 15 + font.getlength(texts[4][: index + 1]) - font.getlength("0") / 2
        assert character.box.left < center < character.box.right < character.box.left + 24


def test_pattern_forces_text_at_low_confidence(reader):
    images = [np.asarray(render_line("12.50"))]
    (unconstrained,) = recognize_lines(reader.model, images, 1)
    (constrained,) = recognize_lines(reader.model, images, 1, r"\d{4}")
    assert constrained.text == "1250"
    assert constrained.confidence < 0.1
    assert unconstrained.confidence > 0.8


def test_low_confidence_line_is_rescored_with_shift():
    def make_scores(*class_probabilities):
        return np.array([[*class_probabilities, 1 - sum(class_probabilities)]])

    first_pass = [make_scores(0.9, 0), make_scores(0.5, 0.4), make_scores(0.5, 0.1)]
    shifted_pass = [make_scores(0.1, 0.8), make_scores(0.3, 0.4)]
    passes = iter([first_pass, shifted_pass])
    session = SimpleNamespace(
        predict_frames=lambda images, threads: next(passes), get_frame_center=float
    )
    model = SimpleNamespace(
        net=load_net(SMALL_CTC_SPEC), classes=("a", "b"), sliding_window_session=session
    )
    lines = decode_lines(model, [np.zeros((16, 8), np.uint8)] * 3, 1)
    assert [line.text for line in lines] == ["a", "b", "a"]
    assert [line.confidence for line in lines] == pytest.approx([0.9, 0.6, 0.4])


def test_classifier_methods_refuse_reader(reader):
    image = render_line("12")
    for method in lambda: reader.predict(image), reader.hessian, lambda: reader.prune(0.5):
        with pytest.raises(mnistlm.InputError, match="reads whole lines"):
            method()


def test_exported_reader_accepts_any_width(reader, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    reader.export(tmp_path / "reader.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "reader.onnx")
    (scores,) = session.run(None, {"pixels": np.zeros((2, 1, 32, 200), np.float32)})
    assert scores.shape == (2, 50, 16)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == [*reader.classes]

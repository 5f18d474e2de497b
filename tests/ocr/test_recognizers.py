"""Recognition of detected lines with either kind of model, through `read`."""

from dataclasses import replace

import msgspec
import pytest
from helpers.pages import LINE_PITCH, get_texts, render_page
from PIL import ImageDraw

import mnistlm
from mnistlm.imaging import MNIST_CONFIG
from mnistlm.ocr import ctc_recognizer


def test_broken_characters_are_merged(template_classifier):
    image = render_page()
    for y in range(104, 300, LINE_PITCH):
        ImageDraw.Draw(image).line((0, y, image.width, y), 255, 2)
    (page,) = template_classifier.read(image)
    assert [len(line.characters) for line in page.lines] == [8, 6, 6]


def test_touching_characters_are_split(recogniser):
    (page,) = recogniser.read(render_page(["20", "56"], character_pitch=29))
    assert get_texts(page) == ["20", "56"]


def test_punctuation_is_read_by_ctc_and_unknown_to_classifier(reader, template_classifier):
    image = render_page(["12.50", "-37"], character_pitch=36)
    assert get_texts(reader.read(image)[0]) == ["12.50", "-37"]
    assert get_texts(template_classifier.read(image)[0]) == ["12?50", "?37"]


def test_skipped_character_becomes_unknown_with_zero_confidence(reader, monkeypatch):
    recognize_lines = ctc_recognizer.recognize_lines

    def skip_second_character(*arguments):
        lines = recognize_lines(*arguments)
        return [
            replace(line, characters=line.characters[:1] + line.characters[2:]) for line in lines
        ]

    monkeypatch.setattr(ctc_recognizer, "recognize_lines", skip_second_character)
    (line,) = reader.read(render_page(["5106"]), turn=0)[0].lines
    assert line.text == "5?06"
    assert line.confidence == 0


def test_pattern_constrains_each_line(recogniser):
    (page,) = recogniser.read(render_page(["31 41", "5926"]), r"\d{3}[0-5]")
    matching_line, forced_line = page.lines
    assert matching_line.text == "3141"
    assert forced_line.text[:3] == "592"
    assert forced_line.text[3] in "012345"
    assert forced_line.confidence < matching_line.confidence


def test_classifier_of_objects_is_rejected(trained_run_directory):
    recogniser = mnistlm.load(trained_run_directory)
    recogniser.model.preparation = msgspec.structs.replace(MNIST_CONFIG, kind="objects")
    with pytest.raises(mnistlm.InputError, match="trained on writing"):
        recogniser.read("page.png")

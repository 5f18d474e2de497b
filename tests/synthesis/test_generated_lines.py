"""The lines that are synthesized for CTC training."""

import numpy as np
import pytest
from helpers.text_lines import SMALL_CTC_SPEC

from mnistlm.datasets import ClassificationSplit
from mnistlm.spec import load_net
from mnistlm.synthesis import LineSynthesizer, skeleton


def test_skeleton_of_vertical_stroke_is_its_center_line():
    image = np.zeros((1, 34, 34), np.uint8)
    image[0, 5:29, 14:19] = 255
    counts, points, radii = skeleton.extract_skeletons(image)
    assert counts == [len(points)]
    assert abs(points[:, 0] - 16).max() <= 0.75
    assert np.ptp(points[:, 1]) > 17
    assert radii[0] == pytest.approx(2.5, abs=0.7)


def test_lines_depend_only_on_seed_and_cover_every_class(mnist):
    classes = tuple("0123456789.,-/?")
    synthesizer = LineSynthesizer(mnist.take(np.arange(300)), classes, load_net("reader"))
    lines = synthesizer.generate_lines(200, [1], 1)
    multithreaded = synthesizer.generate_lines(200, [1], 3)
    reseeded = synthesizer.generate_lines(200, [2], 1)
    np.testing.assert_array_equal(lines.images, multithreaded.images)
    np.testing.assert_array_equal(lines.labels, multithreaded.labels)
    assert not np.array_equal(lines.images, reseeded.images)
    assert set(lines.labels.ravel()) == {-1, *range(15)}
    has_text = lines.labels[:, 0] >= 0
    assert (lines.images[has_text].max(axis=(1, 2)) > 60).all()


def test_synthesizer_skips_blank_characters_and_accepts_degenerate_ones():
    images = np.zeros((4, 50, 40), np.uint8)
    images[1, 20, 20] = 255
    images[2, 5:45, 18:22] = 90
    images[3] = 255
    split = ClassificationSplit(images, np.arange(4))
    synthesizer = LineSynthesizer(split, "abcd", load_net(SMALL_CTC_SPEC))
    assert set(synthesizer.generate_lines(50, [0], 1).labels.ravel()) == {-1, 1, 2, 3}

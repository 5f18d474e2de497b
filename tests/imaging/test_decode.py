"""Decoding: orientation, pages, bit depth, damage and limits."""

import io
import struct
import subprocess
import sys
import warnings

import numpy as np
import pytest
from helpers.datasets import (
    compute_similarity,
    get_mnist_samples,
    load_training_dataset,
    preprocess_array,
)
from helpers.images import draw_four, preprocess_file
from PIL import ExifTags, Image, ImageDraw, PngImagePlugin, TiffImagePlugin

from mnistlm.datasets import load_prediction_inputs
from mnistlm.imaging import MNIST_CONFIG, ImageFile, pillow_io
from mnistlm.imaging.decode import decode_image
from mnistlm.utils.file_io import InputFile


def decode_path(path):
    return decode_image(ImageFile(InputFile.from_path(path)), 900)


def write_tiff(path, pages):
    """`pages` are pairs of an image and its TIFF tags."""
    with TiffImagePlugin.AppendingTiffWriter(path, new=True) as writer:
        for image, tags in pages:
            image.save(writer, "tiff", tiffinfo=tags)
            writer.newFrame()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_decode_applies_exif_orientation(tmp_path, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = tmp_path / f"rotated.{suffix}"
    draw_four().rotate(90, expand=True).save(path, exif=exif)
    gray, size = decode_path(path)
    assert size == gray.shape == (200, 160)
    assert compute_similarity(gray, np.asarray(draw_four())) > 0.99


def test_decode_applies_orientation_despite_mistyped_exif_tag(tmp_path):
    image = Image.new("L", (60, 90), 255)
    ImageDraw.Draw(image).line((30, 20, 30, 70), 0, 4)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.Make] = "a camera"
    stream = io.BytesIO()
    image.rotate(90, expand=True).save(stream, "jpeg", exif=exif)
    text_entry = struct.pack(">HH", ExifTags.Base.Make, 2)
    mistyped_entry = struct.pack(">HH", ExifTags.Base.XResolution, 2)
    (tmp_path / "a.jpg").write_bytes(stream.getvalue().replace(text_entry, mistyped_entry))
    assert preprocess_file(tmp_path / "a.jpg").any(axis=1).sum() == 20


@pytest.mark.parametrize("suffix", ["png", "webp"])
@pytest.mark.filterwarnings("error")
def test_decode_ignores_damaged_exif(tmp_path, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = "a camera"
    valid = exif.tobytes()
    damaged = [b"not a TIFF header", *(valid[:length] for length in range(7, len(valid)))]
    rng = np.random.default_rng(0)
    for index in range(6, len(valid)):
        damaged.append(valid[:index] + rng.bytes(1) + valid[index + 1 :])
    image = draw_four(2, (32, 40), 0.2, (6, 6))
    for content in damaged:
        image.save(tmp_path / f"a.{suffix}", exif=content, lossless=True)
        pixels, _ = decode_path(tmp_path / f"a.{suffix}")
        np.testing.assert_array_equal(np.atleast_3d(pixels)[..., 0], image)


def test_decode_ignores_damaged_exif_text_chunk(tmp_path):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("Raw profile type exif", "\nexif\n8\nnot hexadecimal")
    draw_four().save(tmp_path / "a.png", pnginfo=chunks)
    np.testing.assert_array_equal(decode_path(tmp_path / "a.png")[0], draw_four())


def test_every_tiff_page_is_loaded(tmp_path):
    images, _ = get_mnist_samples(3)
    write_tiff(tmp_path / "pages.tif", [(Image.fromarray(image), {}) for image in images])
    inputs = load_prediction_inputs([tmp_path / "pages.tif"], MNIST_CONFIG)
    assert [source[-5:] for source in inputs.sources] == ["tif:1", "tif:2", "tif:3"]
    np.testing.assert_array_equal(inputs.images, images)


@pytest.mark.parametrize(
    "tags", [{ExifTags.Base.NewSubfileType: 1}, {ExifTags.Base.SubfileType: 2}]
)
@pytest.mark.parametrize("page_count", [1, 2])
def test_tiff_thumbnail_on_first_page_is_skipped(tmp_path, tags, page_count):
    images, _ = get_mnist_samples(page_count)
    pages = [(Image.fromarray(image), {}) for image in images]
    write_tiff(tmp_path / "a.tif", [(Image.new("L", (8, 8)), tags), *pages])
    inputs = load_prediction_inputs([tmp_path / "a.tif"], MNIST_CONFIG)
    np.testing.assert_array_equal(inputs.images, images)


def test_tiff_with_only_a_thumbnail_is_decoded(tmp_path):
    write_tiff(tmp_path / "a.tif", [(draw_four(), {ExifTags.Base.NewSubfileType: 1})])
    np.testing.assert_array_equal(decode_path(tmp_path / "a.tif")[0], draw_four())


def test_16_bit_tiff_with_white_as_zero_is_inverted(tmp_path):
    images = np.random.default_rng(0).integers(0, 65536, (40, 28, 28), np.uint16)
    stream = io.BytesIO()
    Image.fromarray(~images[0]).save(stream, "tiff")
    entry = struct.pack("<HHI", ExifTags.Base.PhotometricInterpretation, 3, 1)
    (tmp_path / "a.tif").write_bytes(stream.getvalue().replace(entry + b"\1", entry + b"\0"))
    config = load_training_dataset((images, np.arange(40) % 2)).preparation
    expected = preprocess_array(images[0], config)[0]
    np.testing.assert_array_equal(preprocess_file(tmp_path / "a.tif", config), expected)


@pytest.mark.parametrize("suffix", ["avif", "webp", "tiff", "jpeg"])
def test_damaged_file_does_not_abort_batch(tmp_path, suffix):
    rng = np.random.default_rng(0)
    stream = io.BytesIO()
    Image.fromarray(get_mnist_samples(1)[0][0]).save(stream, suffix)
    for index in range(60):
        content = bytearray(stream.getvalue())
        content[rng.integers(len(content))] ^= 255
        lost_byte_count = 5 * index if index % 2 else 0
        (tmp_path / f"{index}.{suffix}").write_bytes(content[: len(content) - lost_byte_count])
    inputs = load_prediction_inputs([tmp_path], MNIST_CONFIG)
    assert inputs.problems
    assert len(inputs.problems) + len(inputs.images) >= 60


def test_unreadable_files_are_reported_with_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(pillow_io, "MAX_PIXELS", 10_000)
    draw_four().save(tmp_path / "1.png")
    (tmp_path / "2.jpg").write_text("<html>Sign in</html>")
    (tmp_path / "3.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(100))
    problems = load_prediction_inputs([tmp_path], MNIST_CONFIG).problems
    for (_, message), cause in zip(problems, ("limit", "web page", "JPEG, PNG"), strict=True):
        assert cause in message


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_decompression_warning_is_suppressed_only_while_decoding(tmp_path, monkeypatch, suffix):
    path = tmp_path / f"large.{suffix}"
    draw_four().save(path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 20_000)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert decode_path(path)[1] == (200, 160)
        with pytest.raises(Image.DecompressionBombWarning):
            Image.open(io.BytesIO(path.read_bytes()))


def test_import_adds_no_pillow_warning_filter():
    program = "import warnings, mnistlm.imaging.decode; print(warnings.filters)"
    filters = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "PIL" not in filters

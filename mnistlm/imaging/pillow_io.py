"""Opening image files with Pillow, and converting Pillow images to upright, opaque arrays."""

import logging
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from mnistlm.errors import InputError
from mnistlm.imaging.color import flatten_transparency
from mnistlm.utils.file_io import InputFile, read_header, translate_parser_errors

MAX_PIXELS = 120_000_000
MAX_PAGES = 100_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")

# The operation that sets an image with each EXIF orientation upright.
EXIF_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)
# The keys of `Image.info` from which `Image.getexif` can take an orientation.
ORIENTATION_INFO_KEYS = {"exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"}

# Values of TIFF tags.
WHITE_IS_ZERO = 0  # PhotometricInterpretation
REDUCED_RESOLUTION_BIT = 1  # NewSubfileType
REDUCED_RESOLUTION_TYPE = 2  # SubfileType, which NewSubfileType superseded


class _WarningFilter:
    """A reentrant context that silences Pillow's warnings about size and metadata.

    `check_pixel_count` limits the size, and a metadata fault either raises or is harmless. Filters
    are process-wide, so the first thread to enter installs them and the last to leave removes them.
    That is slow next to decoding a small file, so a loop over files should enter it as well.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._depth = 0
        self._exit_stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._install()
            self._depth += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._exit_stack.close()

    def _install(self) -> None:
        self._exit_stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
        warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")
        pillow_logger = logging.getLogger("PIL")  # it logs some errors before it raises them
        handler = logging.NullHandler()
        pillow_logger.addHandler(handler)
        self._exit_stack.callback(pillow_logger.removeHandler, handler)


warning_filter = _WarningFilter()


@contextmanager
def open_image(file: InputFile) -> Iterator[Image.Image]:
    """Open `file` lazily. Any error from Pillow within the block becomes an InputError."""
    # Given a path, Pillow would memory-map an uncompressed TIFF, and garble it if it is rotated.
    with translate_parser_errors(file, "a picture"), file.open() as stream, warning_filter:
        try:
            yield Image.open(stream, formats=FORMATS)
        except Image.DecompressionBombError as error:
            raise _make_size_error(str(file)) from error
        except UnidentifiedImageError as error:
            read_header(file)  # raises a more specific error for a failed download
            raise InputError(
                f"{file} is not a picture in one of these formats: {', '.join(FORMATS)}."
            ) from error


def check_pixel_count(pixel_count: int, origin: str) -> None:
    """Raise InputError if the image called `origin` has more than `MAX_PIXELS` pixels."""
    if pixel_count > MAX_PIXELS:
        raise _make_size_error(origin)


def _make_size_error(origin: str) -> InputError:
    return InputError(f"{origin} is over the limit of {MAX_PIXELS // 10**6} megapixels.")


def list_page_indices(file: InputFile) -> list[int]:
    """Return the zero-based indices of a TIFF's pages, without its thumbnails.

    A damaged file raises nothing here. It gets the pages whose decoding will report the damage.
    """
    try:
        with open_image(file) as image:
            page_indices = list(_iterate_full_size_pages(image))
    except InputError:
        return [0, 1] if _can_load_first_page(file) else [0]
    if len(page_indices) > MAX_PAGES:
        raise InputError(f"{file} is over the limit of {MAX_PAGES:,} pages.")
    return page_indices


def seek_main_page(image: Image.Image) -> None:
    """Seek a TIFF that starts with a thumbnail to its first full-size page, if it has one."""
    if image.format == "TIFF" and _is_thumbnail(image):
        image.seek(next(_iterate_full_size_pages(image), 0))


def _iterate_full_size_pages(image: Image.Image) -> Iterator[int]:
    for page_index in range(min(getattr(image, "n_frames", 1), MAX_PAGES + 1)):
        image.seek(page_index)
        if not _is_thumbnail(image):
            yield page_index


def _is_thumbnail(image: Image.Image) -> bool:
    """Return whether the current page is tagged as a reduced-resolution copy of another."""
    tags = getattr(image, "tag_v2", {})
    if tags.get(ExifTags.Base.SubfileType) == REDUCED_RESOLUTION_TYPE:
        return True
    return bool(tags.get(ExifTags.Base.NewSubfileType, 0) & REDUCED_RESOLUTION_BIT)


def _can_load_first_page(file: InputFile) -> bool:
    try:
        with open_image(file) as image:
            check_pixel_count(image.width * image.height, str(file))
            image.load()
    except InputError:
        return False
    return True


def _read_orientation(image: Image.Image) -> int | None:
    """Load `image`, and return the EXIF orientation that is still to be applied, if any."""
    image.load()
    if image.format == "TIFF":  # Pillow applies its orientation as it loads it
        return None
    if image.info.keys().isdisjoint(ORIENTATION_INFO_KEYS):
        return None
    try:
        with warning_filter:
            orientation = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, TypeError, OSError, struct.error):
        return None  # damaged metadata gives no orientation, and the pixels are still valid
    return orientation if orientation in EXIF_TRANSPOSITIONS else None


def convert_to_array(image: Image.Image) -> tuple[np.ndarray, bool]:
    """Return the upright, opaque pixels of `image`, and whether its axes had to be swapped.

    The pixels are uint8 [H, W] or [H, W, 3], except that grayscale of more than 8 bits keeps its
    dtype. A palette is looked up.
    """
    orientation = _read_orientation(image)
    if orientation:
        image = image.transpose(EXIF_TRANSPOSITIONS[orientation])
    return _convert_mode(image), orientation in SIDEWAYS_ORIENTATIONS


def _convert_mode(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # `convert` would clip these at 255
        return _convert_high_bit_depth(image)
    if image.has_transparency_data:
        image = flatten_transparency(image.convert("RGBA"))
    target_mode = "L" if image.mode in ("1", "L") else "RGB"
    return np.asarray(image if image.mode == target_mode else image.convert(target_mode))


def _convert_high_bit_depth(image: Image.Image) -> np.ndarray:
    pixels = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    if tags.get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO:
        pixels = ~pixels if pixels.dtype.kind == "u" else pixels.max() - pixels
    return pixels.astype(np.uint16) if image.mode.startswith("I;16") else pixels

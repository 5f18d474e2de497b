"""References to images that have been found but not yet decoded."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from mnistlm.utils.file_io import InputFile

if TYPE_CHECKING:
    from PIL import Image

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif"),
)
IMAGE_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"II*\0", b"MM\0*")
MULTI_PAGE_SUFFIXES = (".tif", ".tiff")


@dataclass(frozen=True, slots=True)
class ImageFile:
    """An image file, or one page or one rectangle of it.

    Attributes:
        file: The file, on disk or in an archive.
        page: The zero-based page of a multi-page file. None selects the main image.
        box: (left, top, right, bottom) in pixels of the upright image, to crop to.
        opened_image: The caller's Pillow image, which is decoded in place of `file`.
    """

    file: InputFile
    page: int | None = None
    box: tuple[int, int, int, int] | None = None
    opened_image: "Image.Image | None" = field(default=None, compare=False, repr=False)

    @classmethod
    def from_pillow(cls, image: "Image.Image", name: str) -> "ImageFile":
        """Wrap a Pillow image, so that it is treated as a file is. Messages call it `name`."""
        path = getattr(image, "filename", "")
        is_unloaded_tiff = image.format == "TIFF" and bool(getattr(image, "tile", None))
        if is_unloaded_tiff and os.path.isfile(path):
            # Pillow 11 would garble it if it is rotated, and its first page may be a thumbnail.
            return cls(InputFile.from_path(os.fsdecode(path)), image.tell() or None)
        return cls(InputFile(name, (name,), b""), opened_image=image)

    def __str__(self) -> str:
        name = str(self.file)
        if self.page is not None:
            name += f":{self.page + 1}"
        if self.box:
            name += f" at {self.box[0]},{self.box[1]}"
        return name


# An array [N, H, W] or [N, H, W, C] with its stored values, or files to decode.
ImageBatch = np.ndarray | Sequence[ImageFile]


def has_image_suffix(name: str) -> bool:
    """Return whether a file name ends in one of `IMAGE_SUFFIXES`, in any case."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def list_pages(file: InputFile) -> list[ImageFile]:
    """Return an ImageFile for each page of a TIFF, and a single one for any other file."""
    if not file.name.lower().endswith(MULTI_PAGE_SUFFIXES):
        return [ImageFile(file)]
    from mnistlm.imaging.pillow_io import list_page_indices

    page_indices = list_page_indices(file)
    if len(page_indices) <= 1:
        return [ImageFile(file)]
    return [ImageFile(file, page_index) for page_index in page_indices]

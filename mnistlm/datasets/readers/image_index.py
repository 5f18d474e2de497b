"""Looking up the image file that a cell of a manifest names."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cached_property

from mnistlm.datasets.labels import get_label_key
from mnistlm.datasets.names import parse_name, parse_path
from mnistlm.datasets.source import TRAIN, VALIDATION
from mnistlm.imaging.image_file import has_image_suffix
from mnistlm.utils.file_io import InputFile

DIGIT_RUN = re.compile(r"[0-9]+")


class ImageIndex:
    """Finds the image file that a cell of a manifest names."""

    def __init__(
        self,
        list_images: Callable[[], Sequence[InputFile]],
        *,
        selected: Collection[InputFile] | None = None,
        matches_numbers: bool = False,
    ) -> None:
        """Index the result of `list_images`, which is called only if a lookup needs it.

        `selected` are the images that --images names. Without it, a cell may also be the path of
        any file on disk. With `matches_numbers`, the cell '7' also matches 'image_7.png'.
        """
        self._list_images = list_images
        self._selected_paths = None if selected is None else {image.path for image in selected}
        self._matches_numbers = matches_numbers

    @cached_property
    def _images(self) -> Sequence[InputFile]:
        return self._list_images()

    @cached_property
    def _images_by_name(self) -> dict[str, list[InputFile]]:
        images = defaultdict(list)
        for image in self._images:
            name = unicodedata.normalize("NFC", image.name)
            images[name].append(image)
            images[name.rpartition(".")[0]].append(image)
        return images

    @cached_property
    def _images_by_number(self) -> dict[str, list[InputFile]]:
        """Spreadsheets drop the leading zeros of an ID such as 0007."""
        images = defaultdict(list)
        for image in self._images:
            stem = image.name.rpartition(".")[0]
            numbers = DIGIT_RUN.findall(stem)
            if len(numbers) == 1 and (self._matches_numbers or stem == numbers[0]):
                images[numbers[0].lstrip("0")].append(image)
        return images

    @cached_property
    def _directories(self) -> set[tuple[str, ...]]:
        return {image.parts[:-1] for image in self._images}

    @cached_property
    def directory_keys(self) -> set[str]:
        """The class key of each directory name above an image."""
        return {get_label_key(part) for directory in self._directories for part in directory}

    @cached_property
    def _directory_splits(self) -> set[str]:
        return {parse_path(directory).split for directory in self._directories}

    def is_selected(self, image: InputFile) -> bool:
        """Return whether --images, if it was given, includes `image`."""
        return self._selected_paths is None or image.path in self._selected_paths

    def find(self, cell: str, manifest: InputFile, row: Sequence[str] = ()) -> list[InputFile]:
        """Return the best matches for `cell`. The other cells of its `row` may name a directory."""
        path = cell.replace("\\", "/")
        may_be_on_disk = self._selected_paths is None and manifest.content is None
        if may_be_on_disk and has_image_suffix(path):
            disk_path = os.path.normpath(os.path.join(os.path.dirname(manifest.path), path))
            if os.path.isfile(disk_path):
                return [InputFile.from_path(disk_path)]
        parts = unicodedata.normalize("NFC", path).split("/")
        name = parts[-1]
        directories = [part for part in parts[:-1] if part not in (".", "..")]
        matches = self._images_by_name.get(name, []) if name else []
        if not matches and name.isdecimal():
            matches = self._images_by_number.get(name.lstrip("0"), [])
        matches = [image for image in matches if _lies_in(image, directories)]
        split = parse_path(manifest.parts).split
        if split and split in self._directory_splits and not has_image_suffix(name):
            # train.csv and test.csv may each number their rows from 0.
            allowed_splits = ("", split, TRAIN) if split == VALIDATION else ("", split)
            matches = [image for image in matches if _get_split(image) in allowed_splits]
        if len(matches) <= 1:
            return matches
        row_splits = {parse_name(other).split for other in row if other != cell} - {""}
        preferences = (
            lambda image: bool(split or row_splits) or self.is_selected(image),
            lambda image: image.parts[:-1] == (*manifest.parts[:-1], *directories),
            lambda image: _get_split(image) in (row_splits or {split or TRAIN}),
            self.is_selected,
            lambda image: not set(row).isdisjoint(image.parts[:-1]),
        )
        for is_preferred in preferences:
            matches = list(filter(is_preferred, matches)) or matches
        return matches


def _get_split(image: InputFile) -> str:
    return parse_path(image.parts[:-1]).split


def _lies_in(image: InputFile, directories: list[str]) -> bool:
    """Return whether the image's directories end as `directories` do, which may have more."""
    depth = min(len(directories), max(len(image.parts) - 1, 1))
    if not depth:
        return True
    image_directory = unicodedata.normalize("NFC", os.path.dirname(image.path))
    return image_directory.split(os.sep)[-depth:] == directories[-depth:]

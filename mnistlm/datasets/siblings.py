"""Finding the files that belong with a data file which the user named."""

import os
import re

from mnistlm.datasets.file_scan import DATA_FILE_NAME
from mnistlm.datasets.file_tree import list_files
from mnistlm.datasets.names import IMAGES, LABELS, parse_name
from mnistlm.datasets.source import TRAIN
from mnistlm.imaging.image_file import has_image_suffix
from mnistlm.utils.file_io import InputFile

IMAGE_DIRECTORY_NAME = re.compile(r"ima?g|photo|pic|scan", re.IGNORECASE)


def list_nearby_images(directory: str) -> list[InputFile]:
    """Return the images below `directory`, or else those in a sibling such as ../images."""
    images = [file for file in list_files(directory) if has_image_suffix(file.name)]
    parent = os.path.normpath(os.path.join(directory, os.pardir))
    if images or not os.access(parent, os.R_OK):
        return images
    for name in sorted(filter(IMAGE_DIRECTORY_NAME.search, os.listdir(parent))):
        sibling = os.path.join(parent, name)
        if os.path.isdir(sibling):
            images += [file for file in list_files(sibling) if has_image_suffix(file.name)]
    return images


def _is_same_dataset(other: InputFile, file: InputFile) -> bool:
    if other.name == file.name or not DATA_FILE_NAME.fullmatch(other.name):
        return False
    return parse_name(other.name).words == parse_name(file.name).words


def is_other_half(other: InputFile, file: InputFile) -> bool:
    """Return whether `other` holds the labels of the images in `file`, or the reverse."""
    name = parse_name(file.name)
    other_name = parse_name(other.name)
    if not _is_same_dataset(other, file) or other_name.split != name.split:
        return False
    if name.numbers and other_name.numbers and name.numbers != other_name.numbers:
        return False  # another shard
    return {name.role or IMAGES, other_name.role} == {IMAGES, LABELS}


def is_other_split(other: InputFile, file: InputFile) -> bool:
    """Return whether `other` is another split of the dataset whose training split is `file`."""
    name = parse_name(file.name)
    other_name = parse_name(other.name)
    if not _is_same_dataset(other, file) or name.split != TRAIN:
        return False
    return other_name.split not in ("", TRAIN) and bool(other_name.numbers) <= bool(name.numbers)

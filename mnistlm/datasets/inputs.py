"""The inputs of `predict`: image files, directories, datasets, arrays, tensors or Pillow images."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mnistlm.datasets.discovery import discover_source
from mnistlm.datasets.file_tree import list_files
from mnistlm.datasets.inventory import raise_if_unexplained
from mnistlm.datasets.options import DataOptions
from mnistlm.datasets.source import TEST, RawSplit, ReadContext
from mnistlm.errors import InputError
from mnistlm.imaging import (
    ImageFile,
    PreprocessConfig,
    PreprocessResult,
    preprocess_images,
    preprocess_in_memory,
)
from mnistlm.imaging.image_file import IMAGE_SIGNATURES, has_image_suffix, list_pages
from mnistlm.utils.diagnostics import Diagnostic, format_diagnostics
from mnistlm.utils.file_io import InputFile, read_header


@dataclass
class PredictionInputs:
    """The images that could be read, in input order, and the files that could not.

    Attributes:
        images: uint8 [N, *config.shape].
        several: bool [N], whether each image seems to hold more than one character.
        sources: For each image its file, or 'file:3' for a file's third. Empty for arrays.
        image_files: The images that were image files.
        problems: (source, message) for each file that could not be read.
        problem_positions: For each problem, the number of images before it.
    """

    images: np.ndarray
    several: np.ndarray
    sources: list[str] = field(default_factory=list)
    image_files: list[ImageFile] = field(default_factory=list)
    problems: list[tuple[str, str]] = field(default_factory=list)
    problem_positions: list[int] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"PredictionInputs({len(self.images):,} images, {len(self.problems):,} problems)"

    @property
    def notes(self) -> list[str]:
        """The messages of `diagnostics`."""
        return format_diagnostics(self.diagnostics)

    def _add_problem(self, source: str, message: str) -> None:
        self.problems.append((source, message))
        self.problem_positions.append(len(self.sources))

    def _add_sources(self, path: str, split: RawSplit, result: PreprocessResult) -> None:
        if isinstance(split.images, np.ndarray):
            self.sources += [f"{path}:{row + 1}" for row in range(len(result.images))]
            return
        for row, image in enumerate(split.images):
            if row in result.failures:
                self._add_problem(str(image), result.failures[row])
            else:
                self.sources.append(str(image))
                self.image_files.append(image)


def load_prediction_inputs(
    images: Any, config: PreprocessConfig, options: DataOptions | None = None
) -> PredictionInputs:
    """Preprocess a path, a list of paths, or images in memory.

    An unreadable file becomes one of the `problems`, and the other files are still read.
    """
    options = options or DataOptions()
    items = images if isinstance(images, list | tuple) and images else [images]
    if all(isinstance(item, str | os.PathLike) for item in items):
        return _load_paths([os.fspath(item) for item in items], config, options)
    result = preprocess_in_memory(images, config, options.get_overrides())
    return PredictionInputs(
        result.images, result.has_multiple_characters, diagnostics=result.diagnostics
    )


def _load_paths(
    paths: list[str], config: PreprocessConfig, options: DataOptions
) -> PredictionInputs:
    inputs = PredictionInputs(np.empty((0, *config.shape), np.uint8), np.empty(0, bool))
    results = []
    for path, split in _read_paths(paths, ReadContext(options, config.expected_sizes)):
        if isinstance(split, InputError):
            inputs._add_problem(path, str(split))
            continue
        overrides = options.get_overrides(split.is_transposed)
        try:
            result = preprocess_images(split.images, config, overrides, split.origin)
        except InputError as error:
            inputs._add_problem(path, str(error))
            continue
        results.append(result)
        inputs.diagnostics += split.diagnostics
        inputs._add_sources(path, split, result)
    if results:
        arrays = [result.images for result in results]
        inputs.images = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
        inputs.several = np.concatenate([result.has_multiple_characters for result in results])
        inputs.diagnostics += PreprocessResult.merge_diagnostics(results)
    return inputs


def _read_paths(
    paths: Sequence[str], context: ReadContext
) -> Iterator[tuple[str, RawSplit | InputError]]:
    """Yield each path's samples. Consecutive image files are one split, which is faster."""
    pending: list[ImageFile] = []
    for path in paths:
        content: RawSplit | InputError
        try:
            image_files = _list_image_files(path)
            if image_files:
                pending += image_files
                continue
            content = _read_dataset(path, context)
        except InputError as error:
            content = error
        if pending:
            yield "", RawSplit("", pending)
            pending = []
        yield path, content
    if pending:
        yield "", RawSplit("", pending)


def _list_image_files(path: str) -> list[ImageFile]:
    """Return the pages of the image at `path`, or of those below it. Other data gives []."""
    if os.path.isdir(path):
        files = [file for file in list_files(path) if has_image_suffix(file.name)]
        return [page for file in files for page in list_pages(file)]
    file = InputFile.from_path(path)
    is_image = has_image_suffix(path) or read_header(file).startswith(IMAGE_SIGNATURES)
    return list_pages(file) if is_image else []


def _read_dataset(path: str, context: ReadContext) -> RawSplit:
    """Return the test split of the dataset at `path`, or else its first split."""
    source = discover_source(path, context)
    raise_if_unexplained(source.inventory.unexplained)
    return source.readers.get(TEST, next(iter(source.readers.values())))()

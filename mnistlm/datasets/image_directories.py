"""Splits and labels from the directories that images lie in, or from the images' names."""

import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from mnistlm.datasets import file_name_labels
from mnistlm.datasets.diagnostics import SupersededData
from mnistlm.datasets.names import parse_name, parse_path
from mnistlm.datasets.source import (
    ALL,
    TEST,
    TRAIN,
    DataSource,
    Inventory,
    LabelKind,
    RawSplit,
    ReadContext,
    SkippedFile,
    make_readers,
)
from mnistlm.errors import InputError
from mnistlm.imaging.image_file import list_pages
from mnistlm.utils.file_io import InputFile, read_decompressed
from mnistlm.utils.formatting import common_prefix_length, format_list

FORMAT_NAME = "pictures"
MIN_FLAT_SAMPLE_COUNT = 50  # fewer images outside class directories may only illustrate a dataset
MAX_ROOT_DIRECTORY_COUNT = 8  # among more siblings than this, 'train' is likely to be a class
NON_CLASS_NAMES = {
    *("pictures", "photos", "unknown", "unlabeled", "unlabelled", "all", "samples", "scans"),
}
# Directories that divide the images by something other than class.
SHARD_DIRECTORY = re.compile(r".*(images?|imgs?|part|batch|shard|chunk)[-_ ]?[0-9]+", re.IGNORECASE)
MASK_DIRECTORY = re.compile(r"(.*[-_ ])?(masks|labels|annotations|segmentation.*)", re.IGNORECASE)
FIGURE_DIRECTORY_NAMES = {"docs", "figures", "figs", "assets", "results", "plots"}
MAX_FIGURE_FRACTION = 0.05  # of all images; a larger directory with such a name is a class
FIGURE_WORDS = {
    *FIGURE_DIRECTORY_NAMES,
    *("doc", "figure", "fig", "screenshot", "screenshots"),
    *("preview", "example", "examples", "sample", "samples", "banner", "logo", "cover", "demo"),
    *("overview", "readme", "plot", "meta", "papers", "montage", "teaser"),
}
LABEL_SOURCES = {
    LabelKind.PATTERN: "--label-pattern",
    LabelKind.DIRECTORIES: "the names of the directories",
    LabelKind.FILE_NAMES: "the names of the files",
}

Directory = tuple[str, ...]  # path components
ImageTree = dict[Directory, list[InputFile]]


def group_by_directory(images: Iterable[InputFile]) -> ImageTree:
    """Return the images in each directory, in their given order."""
    tree: ImageTree = defaultdict(list)
    for image in images:
        tree[image.parts[:-1]].append(image)
    return dict(tree)


def could_be_samples(images: Sequence[InputFile]) -> bool:
    """Return whether `images` are numerous or lie in class directories, as figures do not."""
    counts = [
        len(files)
        for directory, files in group_by_directory(images).items()
        if FIGURE_WORDS.isdisjoint(parse_path(directory[-1:]).words)
    ]
    return sum(counts) >= MIN_FLAT_SAMPLE_COUNT or sum(count > 1 for count in counts) > 1


def build_directory_source(
    images: Sequence[InputFile],
    context: ReadContext,
    location: str,
    known_classes: Collection[str] = (),
) -> DataSource:
    """Return the splits and labels that the images' paths give.

    `location` names the data in messages. `known_classes` are those of splits found elsewhere.
    Images outside the splits, or without a label, are left for the inventory to explain.
    """
    tree = _remove_figure_directories(group_by_directory(images))
    trees = _divide_into_splits(_remove_copies(_remove_mask_directories(tree)), location)
    superseded = _find_superseded_directories(trees.pop("", {}), trees.keys())
    splits: dict[str, RawSplit] = {}
    label_kinds = []
    used_paths: set[str] = set()
    class_by_directory: dict[Directory, str] = {}
    classes = set(known_classes)
    for name in sorted(trees, key=lambda name: name != TRAIN):
        tree = trees[name]
        directory_classes = _assign_directory_classes(list(tree), class_by_directory, classes)
        class_by_directory = class_by_directory or directory_classes
        files, labels, label_kind = _label_images(tree, directory_classes, classes, context)
        origin = location if name == ALL else f"the {name} split of {location}"
        splits[name] = _build_split(origin, files, labels, label_kind)
        label_kinds.append(label_kind)
        used_paths.update(file.path for file in files)
        classes.update(labels)
    harmless = tuple(SkippedFile(path, "not a split of the dataset") for path in superseded)
    return DataSource(
        FORMAT_NAME,
        label_kinds[0],
        make_readers(splits),
        Inventory(frozenset(used_paths), harmless),
        (SupersededData(superseded),) if superseded else (),
    )


def _remove_figure_directories(tree: ImageTree) -> ImageTree:
    """Return `tree` without directories such as docs/, which would become small classes.

    One with over half as many images as the typical class is a class, whatever its name.
    """
    counts: Counter[Directory] = Counter()  # by last component, so a class's splits count together
    for directory, files in tree.items():
        counts[directory[-1:]] += len(files)
    max_count = min(MAX_FIGURE_FRACTION * counts.total(), statistics.median(counts.values()) / 2)
    return {
        directory: files
        for directory, files in tree.items()
        if counts[directory[-1:]] > max_count
        or FIGURE_DIRECTORY_NAMES.isdisjoint(map(str.lower, directory[:2]))
    } or tree


def find_mask_directories(directories: Collection[Directory]) -> set[Directory]:
    """Return the `directories` that are, or lie in, one such as masks/ beside images/."""
    subtrees: dict[Directory, list[Directory]] = defaultdict(list)
    for directory in directories:
        for depth in range(1, len(directory) + 1):
            subtrees[directory[:depth]].append(directory)
    image_parents = {root[:-1] for root in subtrees if root[-1].lower().endswith("images")}
    return {
        directory
        for root, subtree in subtrees.items()
        if root[:-1] in image_parents and MASK_DIRECTORY.fullmatch(root[-1])
        for directory in subtree
    }


def _remove_mask_directories(tree: ImageTree) -> ImageTree:
    masks = find_mask_directories(tree)
    return {directory: files for directory, files in tree.items() if directory not in masks} or tree


def _remove_copies(tree: ImageTree) -> ImageTree:
    """Return `tree` without deeper copies of its directories, as flowers/rose/ is of rose/.

    Only names and the first file's content are compared here. The inventory compares every file.
    """
    originals: dict[tuple, Directory] = {}
    copies = set()
    for directory in sorted(tree, key=len):
        files = tree[directory]
        key = (directory[-1:], parse_path(directory).split, tuple(file.name for file in files))
        original = originals.setdefault(key, directory)
        if len(original) < len(directory) and have_same_content(files[0], tree[original][0]):
            copies.add(directory)
    return {directory: files for directory, files in tree.items() if directory not in copies}


def have_same_content(first: InputFile, second: InputFile) -> bool:
    """Return whether both files can be read, and are equal."""
    try:
        return read_decompressed(first) == read_decompressed(second)
    except InputError:  # whoever uses the file reports the cause
        return False


def _build_split(
    origin: str, files: list[InputFile], labels: Sequence[str], label_kind: LabelKind
) -> RawSplit:
    """Return a sample for each page of each file."""
    pages = [list_pages(file) for file in files]
    images = [page for file_pages in pages for page in file_pages]
    if not labels:
        return RawSplit(origin, images)
    page_labels = np.repeat(labels, list(map(len, pages)))
    return RawSplit(origin, images, page_labels, LABEL_SOURCES[label_kind])


def _divide_into_splits(tree: ImageTree, location: str) -> dict[str, ImageTree]:
    """Return each split's images, by directory without the split's own. "" has the rest."""
    trees: dict[str, ImageTree] = defaultdict(dict)
    for split, directory, inner_directory in _assign_splits(tree, (), location):
        trees[split].setdefault(inner_directory, []).extend(tree[directory])
    if trees.keys() == {""}:
        return {ALL: trees[""]}
    if TRAIN not in trees and "" in trees:
        unassigned = [file for files in trees[""].values() for file in files]
        if could_be_samples(unassigned):
            trees[TRAIN] = trees.pop("")
    return dict(trees)


def _assign_splits(
    tree: ImageTree, parent: Directory, location: str
) -> Iterator[tuple[str, Directory, Directory]]:
    """Yield (split or "", directory, directory without the split's name) below `parent`."""
    depth = len(parent)
    children: dict[str, ImageTree] = defaultdict(dict)
    for directory, files in tree.items():
        if directory == parent:
            yield "", directory, directory
        else:
            children[directory[depth]][directory] = files
    split_by_child = _find_split_directories(children, depth, location)
    for child, subtree in children.items():
        if not split_by_child:
            yield from _assign_splits(subtree, (*parent, child), location)
        elif child in split_by_child:
            for directory in subtree:
                yield split_by_child[child], directory, (*parent, *directory[depth + 1 :])
        else:
            yield from (("", directory, directory) for directory in subtree)


def _find_split_directories(
    children: dict[str, ImageTree], depth: int, location: str
) -> dict[str, str]:
    """Return the split of each sibling directory that is one. 'train' may also be a class."""
    candidates: dict[str, list[str]] = defaultdict(list)
    for child in children:
        if parse_name(child).split:
            candidates[parse_name(child).split].append(child)
    if not candidates or not _are_split_directories(candidates, children, depth):
        return {}
    return {_select_exact(names, split, location): split for split, names in candidates.items()}


def _are_split_directories(
    candidates: dict[str, list[str]], children: dict[str, ImageTree], depth: int
) -> bool:
    """Return whether the `candidates` among `children`, which are at `depth`, are splits."""
    names = [name for split_names in candidates.values() for name in split_names]
    if len(names) == len(children):
        return True
    subdirectories = {path[-1] for name in names for path in children[name] if path[depth + 1 :]}
    if len(candidates) == 1 and TRAIN not in candidates:
        # A test directory beside the training images, unless it is one class of two.
        others = [path for name in children if name not in names for path in children[name]]
        repeats_classes = not subdirectories.isdisjoint(path[-1] for path in others)
        return repeats_classes or (names == [TEST] and len(others) > 1)
    is_majority = 2 * len(names) >= len(children)
    if is_majority and len(candidates) > 1:
        return True
    if subdirectories:
        return is_majority or TRAIN not in candidates or len(children) <= MAX_ROOT_DIRECTORY_COUNT
    if TRAIN not in candidates or len(children) > MAX_ROOT_DIRECTORY_COUNT // 2:
        return False
    subtrees = [children[name] for name in candidates[TRAIN]]
    training_files = [file for subtree in subtrees for files in subtree.values() for file in files]
    return file_name_labels.infer_labels(training_files) is not None


def _select_exact(names: list[str], split: str, location: str) -> str:
    names = [name for name in names if parse_name(name).is_exact] or names
    names = [name for name in names if name.lower() == split] or names
    if len(names) > 1:
        raise InputError(
            f"{location} has more than one directory that could be the {split} split: "
            f"{format_list(names)}. Rename one of them '{split}', or select it with --images DIR."
        )
    return names[0]


def _find_superseded_directories(tree: ImageTree, splits: Collection[str]) -> tuple[str, ...]:
    """Return the paths of directories such as train_old, whose split has an exact directory."""
    paths: dict[str, None] = {}
    for directory, files in tree.items():
        for depth, name in enumerate(map(parse_name, directory)):
            if name.split in splits and name.words:
                paths[files[0].path.rsplit(os.sep, len(directory) - depth)[0]] = None
                break
    return tuple(paths)


def _label_images(
    tree: ImageTree,
    directory_classes: dict[Directory, str],
    known_classes: set[str],
    context: ReadContext,
) -> tuple[list[InputFile], Sequence[str], LabelKind]:
    """Return the files that have a label and their labels, or else all files and no labels."""
    files = [file for directory_files in tree.values() for file in directory_files]
    labels: Sequence[str | None]
    if context.options.label_pattern:
        label_kind = LabelKind.PATTERN
        labels = file_name_labels.match_label_pattern(files, context.options.label_pattern)
    else:
        label_kind = LabelKind.DIRECTORIES
        labels = [
            directory_classes.get(file_parent) for file_parent in tree for _ in tree[file_parent]
        ]
        name_labels = _get_name_labels(files, set(directory_classes.values()), known_classes)
        if name_labels:
            label_kind = LabelKind.FILE_NAMES
            labels = name_labels
    if not any(labels):
        return files, [], LabelKind.NONE
    labeled_files = [file for file, label in zip(files, labels, strict=True) if label]
    return labeled_files, list(filter(None, labels)), label_kind


def _get_name_labels(
    files: list[InputFile], directory_classes: set[str], known_classes: set[str]
) -> Sequence[str] | None:
    """Return the labels in the files' names, unless the directories give the classes."""
    if len(directory_classes) > 1 or any(map(_is_symbol_or_number, directory_classes)):
        return None
    if not known_classes:
        return file_name_labels.infer_labels(files)
    return None if directory_classes else file_name_labels.find_known_labels(files, known_classes)


def _is_symbol_or_number(name: str) -> bool:
    """Return whether `name` is surely a class, as 'a' and '12' are."""
    return len(name) == 1 or name.isdecimal()


def _assign_directory_classes(
    directories: list[Directory], earlier_classes: dict[Directory, str], known_classes: set[str]
) -> dict[Directory, str]:
    """Return the class of each directory that has one, consistently with the earlier splits."""
    inferred = infer_directory_classes(directories)
    if not known_classes:
        return inferred
    recognized = {}
    for directory in directories:
        name = earlier_classes.get(directory) or _find_known_class(directory, known_classes)
        if name:
            recognized[directory] = name
    names = set(inferred.values())
    if len(names) < 2 and not any(map(_is_symbol_or_number, names)):
        return recognized  # a single directory that is no known class only wraps the images
    return inferred | recognized


def _find_known_class(directory: Directory, known_classes: set[str]) -> str | None:
    """Return the first run of consecutive path components that names a known class."""
    for start in range(len(directory)):
        for end in range(len(directory), start, -1):
            name = "/".join(directory[start:end])
            if name in known_classes:
                return name
    return None


def are_in_class_directories(paths: Iterable[str]) -> bool:
    """Return whether the directories of `paths`, other than splits, give several classes."""
    directories = {
        tuple(part for part in parent.split(os.sep) if not parse_name(part).split)
        for parent in set(map(os.path.dirname, paths))
    }
    return len(set(infer_directory_classes(sorted(directories)).values())) > 1


def infer_directory_classes(directories: list[Directory]) -> dict[Directory, str]:
    """Return a class for each directory: the part of its path that distinguishes it."""
    prefix_length = common_prefix_length(directories)
    suffixes = {path: path[prefix_length:] for path in directories if path[prefix_length:]}
    if not suffixes:
        name = directories[0][-1] if directories[0] else ""
        is_generic = not name or name.lower() in NON_CLASS_NAMES or parse_name(name).role
        return {} if is_generic and not _is_symbol_or_number(name) else {directories[0]: name}
    top_names = {suffix[0] for suffix in suffixes.values()}
    leaf_names = {suffix[-1] for suffix in suffixes.values()}
    if len(suffixes) < len(directories) and len(top_names) == 1 and prefix_length:
        return dict.fromkeys(directories, directories[0][prefix_length - 1])  # a/ and a/more/
    tops_are_shards = all(map(SHARD_DIRECTORY.fullmatch, top_names))
    if tops_are_shards and len({suffix[1:] for suffix in suffixes.values()}) == 1:
        return {}  # part1/ or part1/images/
    tops_are_classes = all(map(_is_symbol_or_number, top_names))
    leaves_are_classes = all(map(_is_symbol_or_number, leaf_names))
    has_one_leaf_each = len(suffixes) == len(top_names) and len(leaf_names) in (1, len(top_names))
    if (has_one_leaf_each or tops_are_classes) and not leaves_are_classes:
        return {path: suffix[0] for path, suffix in suffixes.items()}  # cat/images/ or 7/writer/
    leaves_repeat = leaves_are_classes and not tops_are_classes and len(leaf_names) < len(suffixes)
    if leaves_repeat or tops_are_shards:
        return {path: suffix[-1] for path, suffix in suffixes.items()}  # writer/7/ or part1/cat/
    tops_with_images = {suffix[0] for suffix in suffixes.values() if len(suffix) == 1}
    return {
        path: suffix[0] if suffix[0] in tops_with_images else "/".join(suffix)
        for path, suffix in suffixes.items()
    }

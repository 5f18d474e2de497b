"""The holdout of a dataset without a test split: keeping copies together, and finding it again."""

import base64
import hashlib
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from mnistlm.datasets.labels import get_label_key, map_labels
from mnistlm.datasets.source import RawSplit
from mnistlm.datasets.splits import ClassificationSplit, select_holdout
from mnistlm.errors import InputError
from mnistlm.imaging import ImageFile
from mnistlm.utils.file_io import InputFile, open_decompressed, translate_parser_errors

HELD_OUT = "held-out"  # the name of the split that stands in for a missing test split
HOLDOUT_FRACTION = 0.1
MAX_HOLDOUT_COUNT = 10_000
DIGEST_BYTES = 8
MIN_FOUND_FRACTION = 0.5  # of the expected held-out samples, in a dataset that is the run's own
MAX_COPY_COUNT = 100  # more files with one source name are a naming scheme, not copies

_AUGMENTATION = (
    r"aug(ment(ed|ation)?)?|rot(at(ed?|ion))?|[hv]?flip(ped)?|mirror(ed)?|copy|blur(red)?"
    r"|nois[ey]|shift(ed)?|zoom(ed)?|shear(ed)?"
)
# Each matches the stem of an augmented copy, with the name of the source image as group 1.
COPY_NAMES = (
    re.compile(r"(.+)_[a-z]{3,4}\.rf\.[0-9a-f]+", re.IGNORECASE),  # Roboflow
    re.compile(r".+_original_(.+)\.[a-z]{3,4}_[0-9a-f-]{36}", re.IGNORECASE),  # Augmentor
    re.compile(rf"(.+?)([-_ ]+({_AUGMENTATION})[-_ ]*\(?-?[0-9]*\)?)+", re.IGNORECASE),
)


def select_test_holdout(strata: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Return bool [N]: a tenth of each stratum. It is all false if each has only one sample."""
    count = min(max(1, round(HOLDOUT_FRACTION * len(strata))), MAX_HOLDOUT_COUNT)
    return select_holdout(strata, min(count, len(strata) - len(np.unique(strata))), groups)


def _hash_file(file: InputFile) -> bytes:
    try:
        with open_decompressed(file) as stream:
            return hashlib.file_digest(stream, "sha1").digest()
    except InputError:  # preprocessing reports the file
        return file.path.encode(errors="surrogateescape")


def _iterate_contents(split: RawSplit) -> Iterator[bytes]:
    """Yield bytes that identify each image, whatever its file is called."""
    if isinstance(split.images, np.ndarray):
        yield from (image.tobytes() for image in split.images)
        return
    last_file = None
    file_hash = b""
    for image in split.images:
        if image.opened_image is not None:
            with translate_parser_errors(image.file, "an image"):  # Pillow loads it only now
                content = image.opened_image.tobytes()
            yield content
            continue
        if image.file != last_file:  # pages and boxes share their file
            last_file = image.file
            file_hash = _hash_file(image.file)
        yield file_hash + repr((image.page, image.box)).encode()


def _get_label_keys(split: RawSplit) -> list[str]:
    assert split.labels is not None
    return map_labels(split.labels, get_label_key).tolist()


def compute_digests(split: RawSplit) -> np.ndarray:
    """Return uint64 [N]: a hash of each sample's stored content and label."""
    digests = [
        hashlib.sha1(content + label.encode()).digest()[:DIGEST_BYTES]
        for content, label in zip(_iterate_contents(split), _get_label_keys(split), strict=True)
    ]
    return np.frombuffer(b"".join(digests), "<u8")


def encode_digests(digests: np.ndarray) -> str:
    """Return `digests` as base64, to store with a run."""
    return base64.b64encode(digests.tobytes()).decode()


def find_recorded_holdout(digests: np.ndarray, encoded_digests: str) -> np.ndarray | None:
    """Return bool [N], true for the recorded samples, or None if this is another dataset.

    It may have gained or lost samples, or be a subset, which has proportionally fewer of them.
    """
    try:
        recorded = np.frombuffer(base64.b64decode(encoded_digests), "<u8")
    except ValueError as error:
        raise InputError(f"The run's holdout_digests are damaged: {error}.") from error
    remaining = Counter(recorded.tolist())
    mask = np.zeros(len(digests), bool)
    for row, digest in enumerate(digests.tolist()):
        if remaining[digest]:
            remaining[digest] -= 1
            mask[row] = True
    expected_count = min(len(recorded), HOLDOUT_FRACTION * len(digests))
    return mask if mask.sum() >= MIN_FOUND_FRACTION * expected_count else None


def _get_source_name(stem: str) -> str | None:
    """Return the name of the image that a file with this stem is an augmented copy of."""
    for pattern in COPY_NAMES:
        match = pattern.fullmatch(stem)
        if match:
            return match[1]
    return None


def _get_stem(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2].rpartition(".")[0]


def _get_source_keys(images: Sequence[ImageFile], labels: list[str]) -> list[Hashable] | None:
    """Return a key that copies of one source image share, or None if no name is a copy's."""
    stems = [_get_stem(image.file.name) for image in images]
    source_names = list(map(_get_source_name, stems))
    if not any(source_names):
        return None
    keys = [
        (source_name or stem, label)
        for source_name, stem, label in zip(source_names, stems, labels, strict=True)
    ]
    counts = Counter(keys)
    copied = {key for key, source_name in zip(keys, source_names, strict=True) if source_name}
    class_sizes = Counter(labels)
    has_classes = 2 * len(class_sizes) < len(counts)  # unlike transcriptions, which seldom repeat
    groups = {
        key
        for key in copied
        if counts[key] <= MAX_COPY_COUNT and (counts[key] < class_sizes[key[1]] or not has_classes)
    }
    return [key if key in groups else row for row, key in enumerate(keys)]


def find_copy_groups(split: RawSplit, digests: np.ndarray | None) -> np.ndarray | None:
    """Return int [N], equal for copies of one source image, or None if there are no copies.

    Copies have the names that augmentation tools give, or equal `digests`.
    """
    key_lists: list[Sequence[Hashable] | None] = []
    if digests is not None and len(np.unique(digests)) < len(digests):
        key_lists.append(digests.tolist())
    if not isinstance(split.images, np.ndarray):
        key_lists.append(_get_source_keys(split.images, _get_label_keys(split)))
    parents = list(range(len(split.images)))  # a disjoint-set forest

    def find_root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    has_copies = False
    for keys in filter(None, key_lists):
        first_rows: dict[Hashable, int] = {}
        for row, key in enumerate(keys):
            first_row = first_rows.setdefault(key, row)
            if first_row != row:
                parents[find_root(row)] = find_root(first_row)
                has_copies = True
    return np.array(list(map(find_root, range(len(parents))))) if has_copies else None


def count_leaked_samples(evaluation: ClassificationSplit, train: ClassificationSplit) -> int:
    """Return how many evaluation images equal a training image, or share its source image."""
    contents = [image.tobytes() for image in evaluation.images]
    shared = set(contents).intersection(image.tobytes() for image in train.images)
    is_leaked = np.array([content in shared for content in contents])
    evaluation_keys = _get_roboflow_keys(evaluation)
    if any(evaluation_keys):
        train_keys = set(filter(None, _get_roboflow_keys(train)))
        is_leaked |= [key in train_keys for key in evaluation_keys]
    return int(is_leaked.sum())


def _get_roboflow_keys(split: ClassificationSplit) -> list[tuple[str, bytes] | None]:
    """Other copies' names are not compared across splits, where each may count from 0."""
    stems = (_get_stem(source) if ".rf." in source else "" for source in split.sources or ())
    matches = map(COPY_NAMES[0].fullmatch, stems)
    return [
        (match[1], split.labels[row].tobytes()) if match else None
        for row, match in enumerate(matches)
    ]

"""Parsing the name of a file, directory or array into its dataset, split, role and shard."""

import re
from collections.abc import Iterable
from functools import lru_cache

from msgspec import Struct

from mnistlm.datasets.source import TEST, TRAIN, VALIDATION

IMAGES = "images"
LABELS = "labels"

SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training", "trn"), TRAIN),
    **dict.fromkeys(("test", "testing", "tst"), TEST),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VALIDATION),
}
ROLE_BY_WORD = {
    **dict.fromkeys(("x", "images", "image", "imgs", "img", "data", "features"), IMAGES),
    **dict.fromkeys(("y", "labels", "label", "lbl", "lbls", "target", "targets"), LABELS),
}
FORMAT_WORDS = {
    *("idx", "ubyte", "int", "npz", "npy", "mat", "hdf", "bin", "parquet", "arff", "csv", "tsv"),
    *("txt", "dat", "xlsx", "jsonl", "gz", "zip", "tar", "tgz", "xz"),
}
FILLER_WORDS = {"set", "dataset", "arr", "batch", "of", "part"}
RESERVED_WORDS = SPLIT_BY_WORD.keys() | ROLE_BY_WORD.keys() | FORMAT_WORDS | FILLER_WORDS

# Applied in order, before a name is split into words.
REWRITES = (
    (re.compile(r"(?<=[a-z])(?=[A-Z])"), " "),
    (re.compile(r"t10k|\.tes\b", re.IGNORECASE), " test "),
    (re.compile(r"\.tra\b", re.IGNORECASE), " train "),
    (re.compile(r"idx[1-4]|[0-9]+[x×][0-9]+|\.(h5|hdf5|bz2|data)\b", re.IGNORECASE), " "),
)
WORD = re.compile(r"[0-9]{1,18}|[^\W\d_]+")
_AFFIX = "|".join([*ROLE_BY_WORD, "set", "csv", "mnist", ""])
FUSED_WORD = re.compile(f"({_AFFIX})({'|'.join(SPLIT_BY_WORD)})({_AFFIX})")  # xtrain, trainset
# As in train-00001-of-00002-4f2a9c.parquet
SHARD_SUFFIX = re.compile(r"([0-9]{1,9})[-_]of[-_]([0-9]{1,9})(-[0-9a-f]{6,})?", re.IGNORECASE)

LABEL_FILE_WORD = re.compile(r".*label.*|anno(t.*|s)?|gt|(ground)?truth|answers?|solutions?")
CLASS_LIST_WORD = re.compile(
    r".*(map|mapping|encoder|binarizer)|(class|label)?names?|classes|categories"
)


class ParsedName(Struct, frozen=True):
    """The meaning of a name such as 'emnist-digits-test-labels-idx1-ubyte'.

    Attributes:
        words: The words that identify the dataset: ("emnist", "digits").
        numbers: The integers in the name, other than those in `shard`.
        split: TRAIN, VALIDATION, TEST or "".
        role: IMAGES, LABELS or "".
        shard: (index, shard count) of a name such as 'train-00001-of-00004'.
    """

    words: tuple[str, ...]
    numbers: tuple[int, ...]
    split: str
    role: str
    shard: tuple[int, int] | None

    @property
    def is_exact(self) -> bool:
        """Whether the name has nothing but a split, a role and a format."""
        return not self.words and not self.numbers

    @property
    def suggests_class_list(self) -> bool:
        """Whether it is the name of a list of classes, such as label_map."""
        return any(map(CLASS_LIST_WORD.fullmatch, self.words))

    @property
    def suggests_labels(self) -> bool:
        """Whether it is the name of per-sample labels."""
        has_label_word = self.role == LABELS or any(map(LABEL_FILE_WORD.fullmatch, self.words))
        return has_label_word and not self.suggests_class_list

    @property
    def means_labels(self) -> bool:
        """Whether it suggests labels and nothing else, unlike image_attribute_labels."""
        return self.suggests_labels and all(map(LABEL_FILE_WORD.fullmatch, self.words))


@lru_cache(maxsize=4096)
def parse_name(name: str) -> ParsedName:
    """Parse one name. If it has several splits or roles, the last of each applies."""
    shard = SHARD_SUFFIX.search(name)
    name = SHARD_SUFFIX.sub(" ", name)
    for pattern, replacement in REWRITES:
        name = pattern.sub(replacement, name)
    tokens: list[str] = []
    for token in WORD.findall(name.lower()):
        fused = FUSED_WORD.fullmatch(token)
        tokens += filter(None, fused.groups()) if fused else [token]
    words = [token for token in tokens if not token.isdecimal()]
    return ParsedName(
        words=tuple(word for word in words if word not in RESERVED_WORDS),
        numbers=tuple(int(token) for token in tokens if token.isdecimal()),
        split=next(filter(None, map(SPLIT_BY_WORD.get, reversed(words))), ""),
        role=next(filter(None, map(ROLE_BY_WORD.get, reversed(words))), ""),
        shard=(int(shard[1]), int(shard[2])) if shard else None,
    )


def parse_path(parts: Iterable[str]) -> ParsedName:
    """Parse path components as one name."""
    return parse_name(" ".join(parts))


def get_suffix(name: str) -> str:
    """Return a file name's lowercase suffix, ignoring '.gz' and a trailing shard number."""
    name = re.sub(r"\.gz$|-\d+-of-\d+$", "", name.lower())
    return name[name.rfind(".") :] if "." in name else ""

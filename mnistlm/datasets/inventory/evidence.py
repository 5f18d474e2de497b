"""The verdicts on unused files, and the facts about a source from which they are reached."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

from msgspec import Struct

from mnistlm.datasets.file_scan import FileScan
from mnistlm.datasets.image_directories import have_same_content
from mnistlm.datasets.labels import get_label_key
from mnistlm.datasets.options import DataOptions
from mnistlm.datasets.source import DataSource, Entry, LabelKind
from mnistlm.utils.file_io import InputFile

MAX_COMPARED_COPIES = 16  # of the files that share a name


class Harmless(Struct, frozen=True):
    """The file can be ignored, for `reason`."""

    reason: str


class Unexplained(Struct, frozen=True):
    """The file stops the command with `message`. --images bypasses a label file."""

    message: str
    is_label_file: bool = False


Verdict = Harmless | Unexplained


@dataclass(frozen=True)
class Evidence:
    """A source, the files among which it was found, and the path that the user gave."""

    source: DataSource
    scan: FileScan
    options: DataOptions
    location: str

    @property
    def holds_arrays(self) -> bool:
        """Whether the samples are arrays or table rows, rather than image files."""
        return self.source.label_kind is LabelKind.ARRAYS

    @property
    def has_weak_labels(self) -> bool:
        """Whether the labels are missing, or only guessed from file names."""
        return self.source.label_kind in (LabelKind.NONE, LabelKind.FILE_NAMES)

    @property
    def has_inferred_labels(self) -> bool:
        """Whether the labels come from paths, so that a label file would take precedence."""
        return self.has_weak_labels or self.source.label_kind is LabelKind.DIRECTORIES

    @cached_property
    def used_images(self) -> list[InputFile]:
        """The image files that are samples."""
        return [image for image in self.scan.images if image.path in self.source.inventory.used]

    @cached_property
    def used_directories(self) -> set[tuple[str, ...]]:
        """The directories of `used_images`, as path components."""
        return {image.parts[:-1] for image in self.used_images}

    @cached_property
    def class_sizes(self) -> Counter[str]:
        """The number of samples in each class, by class key. It is empty for arrays."""
        sizes: Counter[str] = Counter()
        for read in () if self.holds_arrays else self.source.readers.values():
            labels = read().labels
            for label, count in Counter([] if labels is None else labels.tolist()).items():
                sizes[get_label_key(label)] += count
        return sizes

    @cached_property
    def entries_by_path(self) -> dict[str, list[Entry]]:
        """The scanned arrays and wide tables, by the path of their file or .npz archive."""
        entries = defaultdict(list)
        for entry in self.scan.entries:
            entries[entry.container_path].append(entry)
        return dict(entries)

    @cached_property
    def image_names(self) -> set[str]:
        """The names of the images, with and without their suffix."""
        names = {image.name for image in self.scan.images}
        return names | {name.rpartition(".")[0] for name in names}

    @cached_property
    def _files_by_name(self) -> dict[str, list[InputFile]]:
        files = defaultdict(list)
        for file in self.scan.files:
            files[file.name].append(file)
        return dict(files)

    def is_copy(self, file: InputFile, of_used_file: bool) -> bool:
        """Return whether another scanned file, or a used one, has the same name and content."""
        originals = [other for other in self._files_by_name.get(file.name, []) if other != file]
        if of_used_file:
            originals = [other for other in originals if other.path in self.source.inventory.used]
        originals.sort(key=lambda other: other.parts[-2:] != file.parts[-2:])
        return any(have_same_content(file, other) for other in originals[:MAX_COMPARED_COPIES])

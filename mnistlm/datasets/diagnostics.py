"""What loading a dataset may have to tell the user."""

from mnistlm.datasets.source import TRAIN, SkippedFile
from mnistlm.utils.diagnostics import Diagnostic
from mnistlm.utils.formatting import format_count, format_list

MAX_LISTED_FILES = 5


class SupersededData(Diagnostic, frozen=True):
    """Data such as train_old/ is not used, because a split has a more exact name."""

    paths: tuple[str, ...]

    def format_message(self) -> str:
        paths = format_list(self.paths, MAX_LISTED_FILES)
        return f"Not part of the dataset's splits, and not used: {paths}."


class MetadataIgnored(Diagnostic, frozen=True):
    """A table lists the images of class directories, but no column is named as a label."""

    path: str
    columns: tuple[str, ...]

    def format_message(self) -> str:
        return (
            f"No column of {self.path} ({format_list(self.columns)}) is named as a label, so none "
            "is used. To take the classes from one, give --label-column NAME."
        )


class UnlistedImages(Diagnostic, frozen=True):
    """A label list that the user named omits some of the images."""

    manifest: str
    paths: tuple[str, ...]

    def format_message(self) -> str:
        count = format_count(len(self.paths), "image")
        paths = format_list(self.paths, MAX_LISTED_FILES)
        return f"{self.manifest} omits {count}, which will not be used: {paths}."


class BypassedLabelFiles(Diagnostic, frozen=True):
    """--images selected a dataset in spite of these label files."""

    paths: tuple[str, ...]

    def format_message(self) -> str:
        paths = format_list(self.paths, MAX_LISTED_FILES)
        return f"These files may hold labels, but with --images they are not used: {paths}."


class SingleShard(Diagnostic, frozen=True):
    """The user named one shard of several."""

    path: str
    shard_count: int

    def format_message(self) -> str:
        return (
            f"{self.path} is one of {self.shard_count:,} shards, and only it is used. To use all "
            "of them, name their directory."
        )


class UnusedColumns(Diagnostic, frozen=True):
    """Columns of a pixel table that are neither pixels, label nor index."""

    names: tuple[str, ...]

    def format_message(self) -> str:
        return f"These columns are not used: {format_list(self.names)}."


class PossiblyColumnMajor(Diagnostic, frozen=True):
    """A MATLAB file does not record in which order its images were flattened."""

    def format_message(self) -> str:
        return (
            "The flattened images were read row by row, but MATLAB's reshape goes column by "
            "column. If 'inspect --samples' shows them mirrored and rotated, give --transpose."
        )


class EmnistTransposed(Diagnostic, frozen=True):
    """The images were transposed because the file is named as EMNIST's are."""

    def format_message(self) -> str:
        return "EMNIST stores its images transposed, so they were set upright."


class UnlabeledSplit(Diagnostic, frozen=True):
    """A test or validation split has no labels."""

    origin: str

    def format_message(self) -> str:
        return f"No labels were found for {self.origin}, so it is not used."


class UnlabeledRows(Diagnostic, frozen=True):
    """Some rows of a split are marked as unlabeled."""

    origin: str
    count: int
    total_count: int

    def format_message(self) -> str:
        return (
            f"{self.count:,} of the {self.total_count:,} rows of {self.origin} are marked as "
            "unlabelled (-1 or null), so they are not used."
        )


class TagCombinations(Diagnostic, frozen=True):
    """The column that the user named holds several tags in some cells."""

    tag_count: int
    combination_count: int

    def format_message(self) -> str:
        return (
            f"The labels look like multi-label data: {self.tag_count:,} tags form "
            f"{self.combination_count:,} combinations, and each combination becomes a class."
        )


class LabelsLookLikeText(Diagnostic, frozen=True):
    """A classifier was given labels that seldom repeat."""

    def format_message(self) -> str:
        return (
            "The labels seldom repeat, and each becomes a class. If they are the texts of lines, "
            "train the preset 'reader', or give --from reader in place of the spec."
        )


class LabelsTakenAsCharacters(Diagnostic, frozen=True):
    """A CTC model was given multi-character labels for images that are about square."""

    def format_message(self) -> str:
        return (
            "The images are about square, so each label is taken to name one character. If they "
            "are lines, set strings.data=lines."
        )


class IgnoredCharacters(Diagnostic, frozen=True):
    """Punctuation that the model knows and that no transcription contains."""

    characters: tuple[str, ...]

    def format_message(self) -> str:
        return f"No label has any of {' '.join(self.characters)}, so the loss ignores those."


class InvertedLines(Diagnostic, frozen=True):
    """Text lines that were inverted."""

    count: int

    def format_message(self) -> str:
        return f"Found light ink on dark paper in {format_count(self.count, 'line')}."


class SqueezedLines(Diagnostic, frozen=True):
    """Text lines that are wider than the training input."""

    count: int
    width: int

    def format_message(self) -> str:
        lines = format_count(self.count, "line")
        return f"Training squeezes {lines} to its width of {self.width}."


class UnreadableImages(Diagnostic, frozen=True):
    """Image files that could not be decoded."""

    files: tuple[SkippedFile, ...]

    def format_message(self) -> str:
        reasons = format_list([file.reason for file in self.files], MAX_LISTED_FILES)
        return f"Skipped {format_count(len(self.files), 'image')}. {reasons}"


class BlankImages(Diagnostic, frozen=True):
    """Image files that are uniform after preprocessing."""

    paths: tuple[str, ...]

    def format_message(self) -> str:
        return f"These images look blank: {format_list(self.paths)}."


class ColorStoredAsGray(Diagnostic, frozen=True):
    """All three stored channels are equal."""

    def format_message(self) -> str:
        return "The images are stored in colour but look grey, so one channel is used."


class HoldoutCreated(Diagnostic, frozen=True):
    """A source without a test split was divided."""

    count: int
    total_count: int

    def format_message(self) -> str:
        if not self.count:
            return "With one image a class, none can be held out: the test is on those trained on."
        return (
            f"There is no test split, so {self.count:,} of the {self.total_count:,} images are "
            "held out."
        )


class CopiesKeptTogether(Diagnostic, frozen=True):
    """The holdout split keeps copies of one source image on one side."""

    image_count: int
    source_count: int

    def format_message(self) -> str:
        return (
            f"The {self.image_count:,} images are copies of {self.source_count:,} source images, "
            "by their names or content. Copies of one source image stay in one split."
        )


class MissingClasses(Diagnostic, frozen=True):
    """Classes that one split has and another lacks."""

    split: str
    classes: tuple[str, ...]

    def format_message(self) -> str:
        return f"No {self.split} images for: {format_list(self.classes)}."


class NegativeLabel(Diagnostic, frozen=True):
    """-1 is a class beside 0, 1, 2 and so on, where it often marks unlabeled samples."""

    def format_message(self) -> str:
        return "-1 is used as a class. If it marks unlabelled samples, remove those from the data."


class SimilarClasses(Diagnostic, frozen=True):
    """Two class names differ only in case, character width or a final period."""

    first: str
    second: str

    def format_message(self) -> str:
        return (
            f"'{self.first}' and '{self.second}' are separate classes. To merge them, give "
            f"--relabel '{self.second}={self.first}'."
        )


class SplitLeakage(Diagnostic, frozen=True):
    """Evaluation images that duplicate a training image, or share a source image with one."""

    split: str
    count: int
    total_count: int

    def format_message(self) -> str:
        return (
            f"{self.count:,} of the {self.total_count:,} {self.split} images are also among the "
            "training images, or are copies of them, so the score is optimistic."
        )


class OwnDatasetSplit(Diagnostic, frozen=True):
    """The data is the model's training data, so one side of its holdout split is used."""

    split: str
    count: int
    total_count: int

    def format_message(self) -> str:
        role = "it was trained on" if self.split == TRAIN else "training held out"
        return (
            f"This is the model's own set, so the {self.count:,} of its {self.total_count:,} "
            f"images that {role} are used."
        )


class ScoredOnTrainingImages(Diagnostic, frozen=True):
    """The only labeled split is the one that the model was trained on."""

    def format_message(self) -> str:
        return "The model was trained on these images, so the score is optimistic."


class PossiblyOwnDataset(Diagnostic, frozen=True):
    """The labels match the model's training data, but the images or their order do not."""

    def format_message(self) -> str:
        return (
            "These labels match the model's training data, but its held-out images could not be "
            "identified. If it is that data, most of the images were trained on. Restore the "
            "files' names and order, or for a model file, give its run directory instead."
        )


class UnexplainedInRunData(Diagnostic, frozen=True):
    """A run's data has unexplained files, but its samples are those that the run recorded."""

    problems: tuple[str, ...]

    def format_message(self) -> str:
        return f"The run's samples are unchanged, but a new run would stop here: {self.problems[0]}"

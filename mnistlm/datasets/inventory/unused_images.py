"""Classifying the image files that a source does not use."""

from mnistlm.datasets.image_directories import FIGURE_WORDS, could_be_samples, find_mask_directories
from mnistlm.datasets.inventory.evidence import Evidence, Harmless, Unexplained, Verdict
from mnistlm.datasets.names import parse_path
from mnistlm.datasets.source import TEST, LabelKind
from mnistlm.errors import InputError
from mnistlm.imaging import ImageFile
from mnistlm.imaging.config import Size
from mnistlm.utils.file_io import InputFile
from mnistlm.utils.formatting import format_count, format_list

UNLABELED_WORDS = {"pred", "predict", "prediction", "unlabeled", "unlabelled", "inference"}
MAX_FIGURE_COUNT = 8  # of stray images that only their size marks as figures
SIZE_SAMPLE_COUNT = 16  # of the used images, whose sizes are compared with a stray's
MAX_LISTED_FILES = 5

FIGURE = Harmless("a figure")
UNLABELED = Harmless("unlabelled")
UNLISTED = Harmless("not in the label list")
MASK = Harmless("a segmentation mask")
COPY = Harmless("a copy of an image that is used")


def classify_images(images: list[InputFile], evidence: Evidence) -> dict[InputFile, Verdict]:
    """Return a verdict for each of the unused `images`."""
    if not images or (evidence.holds_arrays and not could_be_samples(images)):
        return dict.fromkeys(images, FIGURE)
    # A word that the samples' own paths have, as in sample_12.png, marks nothing.
    sample_paths = [*evidence.used_directories, *(x.parts for x in evidence.used_images[:1])]
    sample_words = {word for path in sample_paths for word in parse_path(path).words}
    verdicts: dict[InputFile, Verdict] = {}
    mask_directories = find_mask_directories({x.parts[:-1] for x in evidence.scan.images})
    for image in images:
        is_mask = image.parts[:-1] in mask_directories
        verdict = MASK if is_mask else _explain_image(image, sample_words, evidence)
        if verdict:
            verdicts[image] = verdict
    strays = [image for image in images if image not in verdicts]
    if 0 < len(strays) <= MAX_FIGURE_COUNT:
        verdicts |= dict.fromkeys(_find_figures_by_size(strays, evidence), FIGURE)
        strays = [image for image in strays if image not in verdicts]
    if strays:
        verdicts |= dict.fromkeys(strays, Unexplained(_describe_strays(strays, evidence)))
    return verdicts


def _explain_image(image: InputFile, sample_words: set[str], evidence: Evidence) -> Harmless | None:
    directory = image.parts[:-1]
    words = set(parse_path(image.parts).words) - sample_words
    is_among_samples = directory in evidence.used_directories
    if words & FIGURE_WORDS:
        return FIGURE
    if words & UNLABELED_WORDS and not is_among_samples:
        return UNLABELED
    if evidence.holds_arrays and parse_path(directory[-1:]).split == TEST:
        return UNLABELED
    if evidence.options.labels:
        return UNLISTED
    if not is_among_samples and evidence.is_copy(image, of_used_file=True):
        return COPY
    return None


def _find_figures_by_size(strays: list[InputFile], evidence: Evidence) -> list[InputFile]:
    """Return the strays whose size no sample has.

    If the samples differ in size, that counts only for a stray in a directory above them.
    """
    samples = evidence.used_images[:: len(evidence.used_images) // SIZE_SAMPLE_COUNT + 1]
    sample_sizes = set(map(_read_size, samples)) - {None}
    directories = evidence.used_directories
    ancestors = {path[:depth] for path in directories for depth in range(len(path))} - directories
    if len(sample_sizes) != 1:
        strays = [image for image in strays if image.parts[:-1] in ancestors]
    return [image for image in strays if _read_size(image) not in (None, *sample_sizes)]


def _read_size(image: InputFile) -> Size | None:
    """Return the image's (height, width), or None if it cannot be decoded."""
    from mnistlm.imaging.decode import decode_image

    try:
        return decode_image(ImageFile(image), 1)[1]
    except InputError:
        return None


def _describe_strays(strays: list[InputFile], evidence: Evidence) -> str:
    count = format_count(len(strays), "image")
    names = format_list(strays, MAX_LISTED_FILES)
    source = evidence.source
    if source.label_kind is LabelKind.MANIFEST:
        files = (manifest.file for manifest in evidence.scan.manifests)
        manifests = [file for file in files if file.path in source.inventory.used]
        return (
            f"No row of {format_list(manifests, MAX_LISTED_FILES)} names {count}: {names}. If the "
            f"list is complete, give --labels {manifests[0]} to use only what it names."
        )
    if evidence.holds_arrays:
        return (
            f"{evidence.location} holds arrays or tables of images, and also {count} in files: "
            f"{names}. Name the data file as the data, or select the images with --images DIR."
        )
    cause = "outside the class and split directories"
    if source.label_kind is LabelKind.PATTERN:
        cause = "that --label-pattern finds no label for, or that lie outside the splits"
    return (
        f"{evidence.location} has {count} {cause}: {names}. Move them, or select the directory "
        "to use with --images DIR."
    )

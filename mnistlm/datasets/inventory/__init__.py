"""Accounting for every file that a source does not use: it is harmless, or it is unexplained.

A file is harmless only for a stated reason. Whatever could hold samples or labels and has no such
reason is unexplained, and stops the command.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from mnistlm.datasets.diagnostics import BypassedLabelFiles, UnlistedImages
from mnistlm.datasets.file_scan import FileScan
from mnistlm.datasets.inventory.evidence import Evidence, Harmless, Unexplained, Verdict
from mnistlm.datasets.inventory.unused_files import classify_file, classify_sidecars
from mnistlm.datasets.inventory.unused_images import UNLISTED, classify_images
from mnistlm.datasets.source import (
    VALIDATION,
    DataSource,
    Inventory,
    LabelKind,
    ReadContext,
    SkippedFile,
)
from mnistlm.errors import InputError
from mnistlm.utils.diagnostics import Diagnostic
from mnistlm.utils.file_io import InputFile
from mnistlm.utils.formatting import common_prefix_length

MAX_LISTED_PROBLEMS = 5
MAX_SKIPPED_PER_REASON = 10  # more files are listed as their directory
BYPASSED = Harmless("not used with --images")


def complete_inventory(
    source: DataSource, scan: FileScan, context: ReadContext, location: str
) -> DataSource:
    """Return `source` with every file of `scan` in its inventory."""
    options = context.options
    verdicts = _classify_remaining_files(Evidence(source, scan, options, location))
    has_own_labels = source.label_kind in (LabelKind.DIRECTORIES, LabelKind.MANIFEST)
    bypasses_label_files = options.images is not None and has_own_labels
    harmless_paths: dict[Harmless, list[str]] = defaultdict(list)
    unexplained = []
    for file, verdict in verdicts.items():
        if isinstance(verdict, Harmless):
            harmless_paths[verdict].append(file.path)
        elif verdict.is_label_file and bypasses_label_files:
            harmless_paths[BYPASSED].append(file.path)
        else:
            unexplained.append(verdict)
    unexplained.sort(key=lambda verdict: not verdict.is_label_file)  # the likelier cause first
    messages = [verdict.message for verdict in unexplained + _find_unlabeled_validation(source)]
    diagnostics: list[Diagnostic] = list(source.diagnostics)
    if BYPASSED in harmless_paths:
        diagnostics.append(BypassedLabelFiles(tuple(harmless_paths[BYPASSED])))
    if UNLISTED in harmless_paths:
        diagnostics.append(UnlistedImages(str(options.labels), tuple(harmless_paths[UNLISTED])))
    remainder = Inventory(frozenset(), _summarize(harmless_paths), tuple(dict.fromkeys(messages)))
    return replace(source, inventory=source.inventory + remainder, diagnostics=tuple(diagnostics))


def raise_if_unexplained(messages: Sequence[str]) -> None:
    """Raise one InputError for an inventory's `unexplained` messages, if it has any."""
    if not messages:
        return
    lines = list(messages[:MAX_LISTED_PROBLEMS])
    if len(messages) > len(lines):
        lines.append(f"… and {len(messages) - len(lines):,} more.")
    raise InputError("\n".join(lines))


def _classify_remaining_files(evidence: Evidence) -> dict[InputFile, Verdict]:
    """Return a verdict for each scanned file that the source's own inventory lacks."""
    inventory = evidence.source.inventory
    scan = evidence.scan
    accounted = inventory.used | {skipped.file for skipped in inventory.harmless}
    skipped_directories = tuple(skipped.file + os.sep for skipped in inventory.harmless)

    def select_remaining(files: list[InputFile]) -> list[InputFile]:
        files = [file for file in files if file.path not in accounted]
        return [file for file in files if not file.path.startswith(skipped_directories)]

    verdicts = classify_images(select_remaining(scan.images), evidence)
    if scan.sidecars:
        verdicts |= dict.fromkeys(scan.sidecars, classify_sidecars(evidence))
    for file in select_remaining(scan.files):
        if file not in verdicts:
            verdicts[file] = classify_file(file, evidence)
    return verdicts


def _summarize(paths_by_verdict: dict[Harmless, list[str]]) -> tuple[SkippedFile, ...]:
    skipped = []
    for verdict, paths in paths_by_verdict.items():
        if len(paths) <= MAX_SKIPPED_PER_REASON:
            skipped += [SkippedFile(path, verdict.reason) for path in paths]
            continue
        directories = [os.path.dirname(path).split(os.sep) for path in paths]
        directory = os.sep.join(directories[0][: common_prefix_length(directories)]) or "."
        skipped.append(SkippedFile(directory, f"{len(paths):,} files: {verdict.reason}"))
    return tuple(skipped)


def _find_unlabeled_validation(source: DataSource) -> list[Unexplained]:
    """Only a test split is published without labels, so a validation split has lost its own."""
    if source.label_kind is LabelKind.ARRAYS or VALIDATION not in source.readers:
        return []
    split = source.readers[VALIDATION]()
    if split.labels is not None or source.readers[source.primary_split]().labels is None:
        return []
    message = (
        f"No labels were found for {split.origin}. Restore its label list, name one with "
        "--labels FILE, or select the training images with --images DIR."
    )
    return [Unexplained(message)]

"""A self-contained HTML report on a run.

`data` runs the model and collects the numbers. `page` renders them with `page.html`, using
`charts`, `diagram` and `figures`, none of which evaluates anything.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from mnistlm.datasets import Data, DataKeywords
from mnistlm.models.model import require_classifier
from mnistlm.recogniser import Recogniser, load_recogniser
from mnistlm.utils.atomic_write import REPORT_FORMAT, check_writable, write_atomically
from mnistlm.utils.diagnostics import log_diagnostics
from mnistlm.utils.paths import PathLike
from mnistlm.visualization.report.data import collect_report_data, load_run_history
from mnistlm.visualization.report.page import render_page

logger = logging.getLogger(__name__)


def report(
    model: PathLike | Recogniser,
    *others: PathLike | Recogniser,
    out: PathLike,
    data: Data = None,
    patterns: Sequence[int] = (),
    threads: int | None = None,
    **options: Unpack[DataKeywords],
) -> None:
    """Write an HTML page, which works offline, with a model's results and internals.

    Args:
        model: A run directory, a model file, or a model. Only a run directory, or a model that
            `train` returned, has training curves.
        others: Further runs, whose curves are added.
        out: The file to write. An existing file is overwritten only if it is a report too.
        data: The data to evaluate on, as for `evaluate`; by default the run's own.
        patterns: The indices of the evaluated samples whose feature maps are drawn. The default is
            the first sample and the most confident mistake.
        threads: The number of worker threads; by default all cores.
        options: Override what would be inferred about the data, as in `train`.
    """
    check_writable(Path(out), REPORT_FORMAT, [data, options.get("images"), options.get("labels")])
    runs = [load_run_history(source, number) for number, source in enumerate([model, *others], 1)]
    for run in runs[1:]:
        if not run.epochs:
            logger.warning(f"{run.name} has no training curves to add.")
    recogniser = model if isinstance(model, Recogniser) else load_recogniser(model, threads)
    if patterns:
        require_classifier(recogniser.model, "Drawing a sample's feature maps")
    split = recogniser.load_split(data, **options)
    report_data = collect_report_data(
        recogniser.model, split, runs, patterns, threads or recogniser.threads
    )
    log_diagnostics(logger, report_data.diagnostics)
    write_atomically(Path(out), render_page(report_data).encode(errors="backslashreplace"))

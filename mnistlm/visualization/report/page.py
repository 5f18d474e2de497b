"""Rendering of `ReportData` as HTML, with the template `page.html`."""

import os
from collections.abc import Callable
from typing import NamedTuple

import jinja2
import numpy as np

from mnistlm.datasets import ClassificationSplit, TextLineSplit
from mnistlm.evaluation.classification import Evaluation
from mnistlm.evaluation.sequence import SequenceEvaluation
from mnistlm.models import AnyModel
from mnistlm.models.quantized import QuantizedModel
from mnistlm.spec.loader import spec_to_toml
from mnistlm.utils.formatting import common_prefix_length, format_count
from mnistlm.visualization.console import escape_control_characters, format_cell, format_percent
from mnistlm.visualization.evaluation import count_confusions, format_headline
from mnistlm.visualization.report import charts, figures
from mnistlm.visualization.report.data import ReportData, RunHistory
from mnistlm.visualization.report.diagram import build_diagram

# Limits on the gallery of mistakes, which keep the page small enough to use.
MAX_MISTAKE_COUNT = 2000
MAX_MISTAKE_BYTES = 4 << 20  # of uncompressed pixels
EXPANDED_MISTAKE_COUNT = 30  # the others are collapsed
# Widths of a mistake's caption, in characters.
MAX_CLASS_NAME_WIDTH = 12
CAPTION_OVERHEAD_WIDTH = len("read  0.00")
LINE_CAPTION_WIDTH = 22

MAX_MATRIX_CLASS_COUNT = 100  # with more classes, the confusion matrix is omitted
MAX_EXPANDED_CLASS_COUNT = 26  # with more, the table of classes starts collapsed
MAX_LISTED_CONFUSION_COUNT = 5


class MistakeCard(NamedTuple):
    """One entry of the gallery of mistakes."""

    figure: figures.Figure
    source: str
    label: str
    label_score: float | None  # None for a line of text
    predicted: str
    score: float


class MistakeGallery(NamedTuple):
    cards: list[MistakeCard]  # the most confident first
    caption_width: int  # characters
    expanded_count: int = EXPANDED_MISTAKE_COUNT


class ClassTable(NamedTuple):
    """A classifier's confusions, for the table with a row for each class."""

    frequent_confusions: list[tuple[str, str, int]]  # label, prediction, count
    # [label][prediction]: errors as a fraction of the worst cell's. None omits the matrix.
    relative_errors: list[list[float]] | None
    is_expanded: bool


def render_page(report: ReportData) -> str:
    """Return the HTML page. An ensemble's network and filters are those of its first member."""
    member = report.model.members[0]
    config = member.preparation
    logged_runs = [run for run in report.runs if run.epochs]
    if isinstance(report.evaluation, SequenceEvaluation):
        gallery = _build_line_gallery(report.evaluation, report.split)
        class_table = None
    else:
        gallery = _build_sample_gallery(report.evaluation, report.split, report.model)
        class_table = _build_class_table(report.evaluation)
    augmentation_figure = None
    if report.augmentations is not None:
        augmentation_figure = figures.draw_augmentations(report.augmentations, config)
    return _load_template().render(
        title=report.runs[0].name,
        evaluation=report.evaluation,
        headline=format_headline(report.evaluation),
        facts=_list_model_facts(report.model, report.runs[0]),
        member_count=len(report.model.members),
        is_quantized=isinstance(member, QuantizedModel),
        is_classifier=class_table is not None,
        training_charts=charts.build_training_charts(logged_runs),
        gallery=gallery,
        class_table=class_table,
        diagram=build_diagram(member.net),
        filter_figure=figures.draw_first_filters(member),
        connection_tables=figures.draw_connection_tables(member.net),
        spec=spec_to_toml(member.net.spec),
        spectrum=report.spectrum,
        spectrum_chart=report.spectrum and charts.build_spectrum_chart(report.spectrum.density),
        curvature_charts=charts.build_curvature_charts(logged_runs),
        learning_rate_chart=charts.build_learning_rate_chart(logged_runs),
        activations=[
            (sample, figures.draw_activations(sample, config)) for sample in report.activations
        ],
        augmentation_figure=augmentation_figure,
    )


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": format_cell,
        "percent": format_percent,
        "printable": escape_control_characters,
    }
    return environment.get_template("page.html")


def _build_sample_gallery(
    evaluation: Evaluation, split: ClassificationSplit, model: AnyModel
) -> MistakeGallery:
    format_source = _make_source_formatter(split)
    mistakes = sorted(evaluation.mistakes, key=lambda mistake: -mistake.score)
    cards = [
        MistakeCard(
            figure=figures.draw_sample(split.images[mistake.index], model.members[0].preparation),
            source=format_source(mistake.index),
            label=mistake.label,
            label_score=mistake.label_score,
            predicted=mistake.predicted,
            score=mistake.score,
        )
        for mistake in mistakes[: _get_max_card_count(split)]
    ]
    name_width = min(max(map(len, model.classes)), MAX_CLASS_NAME_WIDTH)
    return MistakeGallery(cards, name_width + CAPTION_OVERHEAD_WIDTH)


def _build_line_gallery(
    evaluation: SequenceEvaluation, split: ClassificationSplit
) -> MistakeGallery:
    assert isinstance(split, TextLineSplit)
    format_source = _make_source_formatter(split)
    mistakes = sorted(evaluation.mistakes, key=lambda mistake: -mistake.confidence)
    cards = [
        MistakeCard(
            figure=figures.draw_text_line(split.full_width_images[mistake.index]),
            source=format_source(mistake.index),
            label=mistake.label,
            label_score=None,
            predicted=mistake.predicted,
            score=mistake.confidence,
        )
        for mistake in mistakes[: _get_max_card_count(split)]
    ]
    return MistakeGallery(cards, LINE_CAPTION_WIDTH)


def _get_max_card_count(split: ClassificationSplit) -> int:
    """Return how many of the split's images the gallery can hold."""
    image = split.images[0]
    channel_count = image.shape[2] if image.ndim == 3 else 1
    thumbnail_bytes = min(image.size, channel_count * figures.MAX_SAMPLE_SIDE**2)
    return min(MAX_MISTAKE_COUNT, MAX_MISTAKE_BYTES // thumbnail_bytes)


def _make_source_formatter(split: ClassificationSplit) -> Callable[[int], str]:
    """Return a function that names a sample by its index.

    Paths lose their common directory, which a page that is shared should not reveal.
    """
    paths = split.sources
    if not paths:
        return lambda index: f"sample {index}"
    common_prefix = paths[0][: common_prefix_length(paths)]
    start = common_prefix.rfind(os.sep) + 1
    return lambda index: f"{paths[index][start:]} #{index}"


def _build_class_table(evaluation: Evaluation) -> ClassTable:
    confusions = count_confusions(evaluation)[:MAX_LISTED_CONFUSION_COUNT]
    relative_errors = None
    if len(evaluation.classes) <= MAX_MATRIX_CLASS_COUNT:
        error_counts = np.array(evaluation.confusion)
        np.fill_diagonal(error_counts, 0)
        relative_errors = (error_counts / max(error_counts.max(), 1)).round(2).tolist()
    return ClassTable(
        frequent_confusions=[
            (label, predicted, count) for label, predicted, count in confusions if count > 1
        ],
        relative_errors=relative_errors,
        is_expanded=len(evaluation.classes) <= MAX_EXPANDED_CLASS_COUNT,
    )


def _list_model_facts(model: AnyModel, run: RunHistory) -> list[str]:
    """Return short phrases about the model's size and training."""
    members = model.members
    facts = []
    if len(members) > 1:
        facts.append(f"an ensemble of {len(members)}")
    facts.append(format_count(len(model.classes), "class"))
    facts.append(format_count(sum(member.net.parameter_count for member in members), "parameter"))
    if any(member.is_pruned for member in members):
        facts.append(f"{model.nonzero_parameter_count:,} of them nonzero")
    if isinstance(model, QuantizedModel):
        facts.append(f"quantized to {model.quant_config.bits}-bit weights")
    if run.epochs:
        last_epoch = run.epochs[-1]
        duration = format_count(last_epoch.epochs, "epoch")
        if last_epoch.epoch < last_epoch.epochs:
            duration = f"{last_epoch.epoch:,} of {duration}"
        seconds = sum(epoch.seconds for epoch in run.epochs)
        facts.append(f"{duration} of {members[0].net.spec.train.optimizer} in {seconds:,.1f} s")
    if members[0].rollbacks:
        rollback = members[0].rollbacks[-1]
        facts.append(
            f"rolled back in epoch {rollback.epoch}, and resumed at learning rate "
            f"{rollback.rate:.3g}"
        )
    return facts

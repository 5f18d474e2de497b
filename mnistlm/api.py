"""The public functions. Each command calls one of these, or a method of `Recogniser`.

Each function imports the packages that only it needs, so that the other commands start quickly.
"""

import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import msgspec

from mnistlm.datasets import Data, DataKeywords, DataOptions, Dataset, load_dataset
from mnistlm.errors import InputError
from mnistlm.models import Ensemble, Model
from mnistlm.models.ensemble import require_single_model
from mnistlm.recogniser import Recogniser, load_recogniser
from mnistlm.spec import Settings, SpecSource, load_net
from mnistlm.spec.arguments import build_settings, normalize_spec
from mnistlm.training.run_metadata import DataSourceConfig, RunMetadata, get_data_location
from mnistlm.utils.cpu import resolve_thread_count
from mnistlm.utils.diagnostics import log_diagnostics
from mnistlm.utils.paths import PathLike

if TYPE_CHECKING:
    from mnistlm.ocr.results import Page
    from mnistlm.sweeps.results import RunResult, SweepResult
    from mnistlm.training.callbacks import EventHandler
    from mnistlm.training.config import SpecResolver
    from mnistlm.training.inspection import InspectedDataset
    from mnistlm.training.label_audit import Audit

logger = logging.getLogger(__name__)


def train(
    spec: SpecSource | None = None,
    *,
    data: Data = None,
    out: PathLike | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    lr: float | None = None,
    optimizer: str | None = None,
    validation: float | None = None,
    distort: bool | None = None,
    settings: Settings | None = None,
    threads: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    start_from: PathLike | Recogniser | None = None,
    keep_every: int | None = None,
    on_epoch: Callable[[Recogniser, int], object] | None = None,
    on_event: "EventHandler | None" = None,
    progress: bool | None = None,
    **options: Unpack[DataKeywords],
) -> Recogniser:
    """Train a network, and return it with the run's result as its `outcome`.

    Args:
        spec: A preset's name, a spec file, or a dict of spec keys. The default is "default".
        data: A path, a pair (images, labels), or a training pair and a test pair. The default is
            MNIST.
        out: The run directory. Without it, nothing is written.
        epochs, batch_size, seed, optimizer: The spec's `train` keys of those names.
        lr: The peak learning rate, `train.rate`.
        validation: The number of training samples to hold out, or a fraction below 1.
        distort: True or False turns the spec's augmentation on or off. By default, augmentation
            that the user did not write is applied only if it suits the data.
        settings: Any spec keys, by dotted name, as in {"train.rate": 0.002}.
        threads: The number of workers; all cores by default. The result does not depend on it.
        resume: Continues the run in `out`.
        overwrite: Replaces the run in `out`, once the new one has finished.
        start_from: A model to fine-tune.
        keep_every: Saves the model in `out`/snapshots at epoch 0, at each multiple of this number,
            and at the end. A resumed run keeps its earlier value; 0 turns snapshots off.
        on_epoch: Called with a copy of the model and the number of finished epochs, first with 0.
            After a rollback to the start of the run, the numbers start again. Its return value is
            ignored. To end the run there and still get the model, raise `mnistlm.StopTraining`.
        on_event: Called with each `Progress`, several times a second, and with each `Epoch`.
        progress: Whether to show epochs and a progress bar on standard error. By default they are
            shown in a terminal or a notebook, unless `on_event` is given.
        options: `images` and `labels` name the image directory and the label file. They,
            `prepare`, `pixel_range`, `transpose`, `relabel`, `label_pattern` and `label_column`
            override what would be inferred about the data.
    """
    from mnistlm.training.callbacks import Callback, EventCallback, ModelCallback
    from mnistlm.training.run import TrainConfig, run_training

    if keep_every is not None and keep_every < 0:
        raise InputError(f"keep_every must be >= 0, got {keep_every}")
    if keep_every and not out:
        raise InputError("keep_every needs a directory as `out`; on_epoch gets models without one")
    base_model: PathLike | Model | None
    if isinstance(start_from, Recogniser):
        base_model = require_single_model(start_from.model, "fine-tuning")
    else:
        base_model = start_from
    data_options = DataOptions.from_keywords(options)
    config = TrainConfig(
        spec=normalize_spec(spec),
        settings=build_settings(
            settings,
            distort=distort,
            epochs=epochs,
            batch_size=batch_size,
            seed=seed,
            rate=lr,
            optimizer=optimizer,
            validation=validation,
        ),
        data=data_options.resolve_data(data),
        options=data_options,
        start_from=base_model,
        output_directory=Path(out) if out else None,
        resume=resume,
        overwrite=overwrite,
        threads=threads,
        keep_every=None if keep_every is None else int(keep_every),
    )
    if distort and (spec or not resume):  # a resumed run's own spec is in its checkpoint
        config = replace(config, settings=pin_distortion(config.create_resolver()).settings)
    callbacks: list[Callback] = []
    if on_event:
        callbacks.append(EventCallback(on_event))
    if on_epoch:

        def pass_recogniser(model: Model, metadata: RunMetadata | None, epoch_count: int) -> None:
            on_epoch(Recogniser(model, threads, metadata), epoch_count)

        callbacks.append(ModelCallback(pass_recogniser))
    if progress is None:
        progress = on_event is None and _is_interactive()
    with ExitStack() as stack:
        if progress:
            from mnistlm.visualization.training import display_training_progress

            callbacks.append(EventCallback(stack.enter_context(display_training_progress())))
        result = run_training(config, callbacks)
    return Recogniser(result.model, threads, result.metadata, result)


def _is_interactive() -> bool:
    """Whether standard error is a terminal, or this process is a notebook's kernel."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def load(path: PathLike, *others: PathLike, threads: int | None = None) -> Recogniser:
    """Load a run directory or a model file. Several paths give an ensemble."""
    if others:
        return combine([load(member_path, threads=threads) for member_path in (path, *others)])
    return load_recogniser(path, threads)


def combine(models: Sequence[Recogniser]) -> Recogniser:
    """Return an ensemble, which averages the scores of `models`. Their classes must be equal."""
    if not models:
        raise InputError("models must hold at least one model, got none")
    members = tuple(member for recogniser in models for member in recogniser.model.members)
    fingerprints = {model.metadata and model.metadata.fingerprint for model in models}
    metadata = models[0].metadata if len(fingerprints) == 1 else None
    return Recogniser(Ensemble(members), models[0].threads, metadata)


def import_model(
    source: Any,
    spec: SpecSource | None = None,
    *,
    example_input: Any = None,
    data: Data = None,
    classes: Sequence[str] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    input_range: Sequence[float] | None = None,
    modules: Mapping[str, str] | None = None,
    epsilon: float | None = None,
    edited: bool = False,
    **options: Unpack[DataKeywords],
) -> Recogniser:
    """Make a model from an ONNX file, a PyTorch module or its weights, or an .nnt file.

    Args:
        source: An .onnx file; a `torch.nn.Module`; a state dict, or a .safetensors or `torch.save`
            file of one; or an .nnt file of O'Neill's program.
        spec: The layers of a state dict's network, as a spec file, a dict or a preset's name.
        example_input: A batch that a module accepts. Only its shape and dtype matter.
        data: The dataset that it was trained on, which gives the classes and the preprocessing.
            The model is evaluated on it, as a check.
        classes: The class names, in the order of the outputs.
        mean, std: The arguments of `transforms.Normalize`: one number, or one for each channel.
        input_range: Instead of those, the network's inputs for black and white, such as (0, 255).
        modules: With `spec`, the module for each layer that cannot be matched automatically, as in
            {"C1": "stem.conv"}. "stem.conv+stem.norm" also folds in a batch normalisation.
        epsilon: With `spec`, the epsilon of batch normalisation; by default PyTorch's.
        edited: Accepts a model file that was changed on purpose, and so has a wrong checksum.
    """
    from mnistlm.interop import model_import
    from mnistlm.interop.import_diagnostics import ImportCheck
    from mnistlm.interop.import_options import ImportOptions
    from mnistlm.interop.state_dict import read_state_dict
    from mnistlm.interop.torch_import import import_state_dict
    from mnistlm.training.tasks import get_task

    has_graph = model_import.has_graph(source, example_input)
    if spec is None and not has_graph:
        torch_options = [data, classes, mean, std, input_range, modules, epsilon, *options.values()]
        has_torch_options = any(value is not None for value in torch_options)
        return Recogniser(model_import.import_without_spec(source, edited, has_torch_options))
    data_options = DataOptions.from_keywords(options)
    data = data_options.resolve_data(data)
    import_options = ImportOptions(data, data_options, classes, mean, std, input_range)
    if has_graph:
        if edited or any(value is not None for value in (spec, modules, epsilon)):
            raise InputError(
                "an ONNX file or a module holds its own layers, so --spec, --map, --epsilon and "
                "--edited do not apply"
            )
        result = model_import.import_graph(source, example_input, import_options)
    else:
        if edited:
            raise InputError("an edited model holds its own spec; give either --edited or --spec")
        state_dict = read_state_dict(source if isinstance(source, Mapping) else Path(source))
        net = load_net(normalize_spec(spec))
        get_task(net).require_classification("import")
        result = import_state_dict(state_dict, net, import_options, modules or {}, epsilon)
    log_diagnostics(logger, result.diagnostics)
    if result.data is None:
        return Recogniser(result.model)
    metadata = RunMetadata(DataSourceConfig(get_data_location(result.data), result.data_options))
    recogniser = Recogniser(result.model, metadata=metadata)
    evaluation = recogniser.evaluate(result.data, **msgspec.structs.asdict(result.data_options))
    log_diagnostics(logger, [ImportCheck(evaluation.errors, evaluation.patterns)])
    return recogniser


def inspect(
    data: Data = None,
    spec: SpecSource | None = None,
    *,
    settings: Settings | None = None,
    **options: Unpack[DataKeywords],
) -> "InspectedDataset":
    """Load a dataset as `train` would for `spec`.

    The result has the dataset's `description` and `preparation`, and its preprocessed `train` and
    `test` splits. Its `distort` says whether training would augment the samples.
    """
    from mnistlm.training.inspection import inspect_dataset

    resolver = create_resolver(spec, settings)
    dataset = _load_dataset(resolver, data, options)
    return inspect_dataset(resolver, dataset, resolve_thread_count(None))


def audit(
    data: Data = None,
    spec: SpecSource = "fast",
    *,
    folds: int = 5,
    seed: int | None = None,
    settings: Settings | None = None,
    threads: int | None = None,
    **options: Unpack[DataKeywords],
) -> "Audit":
    """Find the labels that are likely to be wrong, in all splits, by cross-validation.

    Each of the `folds` is scored by a network of `spec` that was trained on the others. The
    result's `suspects` are the images for which another class outscores the label, in descending
    order of the ratio of those scores.
    """
    from mnistlm.training.config import resolve_config
    from mnistlm.training.label_audit import audit_labels
    from mnistlm.training.run_summary import log_config_changes, log_dataset_summary
    from mnistlm.training.tasks import get_task

    resolver = create_resolver(spec, build_settings(settings, seed=seed))
    get_task(resolver.load_network()).require_classification("audit")
    dataset = _load_dataset(resolver, data, options, create_holdout=False)
    log_dataset_summary(dataset.description)
    thread_count = resolve_thread_count(threads)
    config = resolve_config(resolver, dataset, thread_count)
    log_config_changes(config)
    return audit_labels(config.net, dataset, folds, thread_count)


def sweep(
    spec: SpecSource = "default",
    vary: Mapping[str, Any] | None = None,
    *,
    out: PathLike,
    data: Data = None,
    settings: Settings | None = None,
    seeds: int = 1,
    random: int | None = None,
    committee: bool = False,
    scheduler: str | None = None,
    jobs: int | None = None,
    threads: int | None = None,
    on_run: Callable[["RunResult", int, int], None] = lambda run, completed, total: None,
    **options: Unpack[DataKeywords],
) -> "SweepResult":
    """Train every combination of the values in `vary`, and rank them by validation errors.

    It starts worker processes, so a script must call it under `if __name__ == "__main__":`.

    Args:
        vary: A list of values for each spec key. With `random`, a tuple (low, high) is a range.
        out: The directory for the runs and for results.csv. Finished runs in it are not repeated.
        settings: Spec keys for every run.
        seeds: Each combination is trained with the seeds 0 to `seeds` - 1.
        random: The number of random combinations to try, in place of the whole grid.
        committee: Also makes an ensemble of the best combination's seeds.
        scheduler: The address of a Dask cluster. Without it, `jobs` local processes are used.
        threads: The number of threads for each run.
        on_run: Called with each finished run, the number of finished runs, and their total.
    """
    from mnistlm.sweeps.executors import ExecutorConfig
    from mnistlm.sweeps.runner import Sweep
    from mnistlm.sweeps.search_space import create_search_space

    data_options = DataOptions.from_keywords(options)
    runner = Sweep(
        create_resolver(spec, settings),
        Path(out),
        create_search_space(vary or {}),
        seeds,
        random,
        data_options.resolve_data(data),
        data_options,
        ExecutorConfig(scheduler, jobs, threads),
        committee,
    )
    return runner.run(on_run)


def read(
    model: Recogniser | PathLike, pictures: Any, pattern: str | None = None, **options: Any
) -> "list[Page]":
    """Call `Recogniser.read` on a model or its path. "reader" names the bundled CTC model."""
    return _to_recogniser(model).read(pictures, pattern, **options)


def prune(model: Recogniser | PathLike, sparsity: float, **options: Any) -> Recogniser:
    """Call `Recogniser.prune` on a model or its path."""
    return _to_recogniser(model).prune(sparsity, **options)


def quantize(model: Recogniser | PathLike, bits: int = 8, **options: Any) -> Recogniser:
    """Call `Recogniser.quantize` on a model or its path."""
    return _to_recogniser(model).quantize(bits, **options)


def export(model: Recogniser | PathLike, path: PathLike, **options: Any) -> dict[str, Any]:
    """Call `Recogniser.export` on a model or its path."""
    return _to_recogniser(model).export(path, **options)


def create_resolver(spec: SpecSource | None, settings: Settings | None) -> "SpecResolver":
    """Return the resolver for a caller's spec and settings, which may hold NumPy values."""
    from mnistlm.training.config import SpecResolver

    return SpecResolver(normalize_spec(spec), build_settings(settings))


def pin_distortion(resolver: "SpecResolver") -> "SpecResolver":
    """Copy the spec's `distort.severity` into the settings, where no pilot run overrides it."""
    severity = resolver.load_network().spec.distort.severity
    return replace(resolver, settings={**resolver.settings, "distort.severity": severity})


def _load_dataset(
    resolver: "SpecResolver", data: Data, options: DataKeywords, create_holdout: bool = True
) -> Dataset:
    data_options = DataOptions.from_keywords(options)
    return load_dataset(
        data_options.resolve_data(data),
        resolver.get_input_constraints(),
        data_options,
        create_holdout=create_holdout,
    )


def _to_recogniser(model: Recogniser | PathLike) -> Recogniser:
    return model if isinstance(model, Recogniser) else load(model)

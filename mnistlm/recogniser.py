"""`Recogniser`: the public interface of a trained model. It delegates to the lower packages."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from mnistlm.datasets import ClassificationSplit, Data, DataKeywords, DataOptions, PredictionInputs
from mnistlm.engine import DEFAULT_CACHE_BYTES, Samples, Tensors
from mnistlm.errors import InputError, require_extra
from mnistlm.imaging.preprocess import find_blank_images, is_preprocessed
from mnistlm.models import AnyModel, Model, save_model
from mnistlm.models.ensemble import require_single_model
from mnistlm.models.introspection import compute_activations, replace_tensors
from mnistlm.models.model import require_classifier
from mnistlm.models.quantized import QuantizedModel, dequantize_model
from mnistlm.models.serialization import find_model_file, load_model
from mnistlm.prediction import BlankImagesEvaluated, MultipleCharactersFound, Prediction
from mnistlm.spec.loader import spec_to_dict
from mnistlm.training.model_data import ModelDataLoader
from mnistlm.training.run_directory import find_run_metadata
from mnistlm.training.run_metadata import RunMetadata
from mnistlm.utils.atomic_write import MODEL_FORMAT, check_writable
from mnistlm.utils.cpu import resolve_thread_count
from mnistlm.utils.diagnostics import Diagnostic, DiagnosticLogger
from mnistlm.utils.formatting import format_count, format_list
from mnistlm.utils.paths import PathLike, is_path

if TYPE_CHECKING:
    from mnistlm.compression.pruning import PruningRound
    from mnistlm.curvature.analysis import CurvatureAnalysis
    from mnistlm.curvature.linear_operator import ParameterOperator
    from mnistlm.evaluation.classification import Evaluation
    from mnistlm.evaluation.comparison import ErrorComparison
    from mnistlm.evaluation.sequence import SequenceEvaluation
    from mnistlm.interop.torch_export import TorchNet
    from mnistlm.ocr.results import Page
    from mnistlm.spec.layer_table import LayerTables
    from mnistlm.training.run import TrainResult

DEFAULT_HESSIAN_SAMPLE_COUNT = 500  # drawn from a dataset; in-memory arrays are used whole
UINT8 = np.dtype(np.uint8)
logger = logging.getLogger(__name__)


class ModelDequantized(Diagnostic, frozen=True):
    """An operation that needs float weights was applied to a quantized model."""

    operation: str

    def format_message(self) -> str:
        return f"{self.operation} takes a quantized model as a float net with its rounded weights."

    @property
    def deduplication_key(self) -> Self:
        return self


class Recogniser:
    """A trained network or ensemble, which preprocesses images as it did in training.

    A `data` argument is a path, "mnist" for the bundled dataset, or a pair (images, labels). It
    defaults to the dataset of the run that made the model. `options` are the data options
    `prepare`, `pixel_range`, `transpose`, `relabel`, `label_pattern` and `label_column`, and for a
    dataset also the paths `images` and `labels`.

    Attributes:
        model: The weights, spec, classes and preprocessing.
        threads: The number of worker threads.
        metadata: Where the run's dataset is, if that is known.
        outcome: The run's history and test errors, if `train` returned this object.
        quantization: The errors before and after, if `quantize` returned this object.
    """

    def __init__(
        self,
        model: AnyModel,
        threads: int | None = None,
        metadata: RunMetadata | None = None,
        outcome: "TrainResult | None" = None,
        quantization: "ErrorComparison | None" = None,
    ) -> None:
        self.model = model
        self.threads = resolve_thread_count(threads)
        self.metadata = metadata
        self.outcome = outcome
        self.quantization = quantization
        self._diagnostic_logger = DiagnosticLogger(logger)

    def __repr__(self) -> str:
        members = self.model.members
        parameter_count = sum(member.net.parameter_count for member in members)
        size = format_count(parameter_count, "parameter")
        if len(members) > 1:
            size = f"{len(members)} nets, {size}"
        return f"Recogniser({size}, classes {format_list(self.classes)})"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def summary(self) -> "LayerTables":
        """Return the layer table: types, output shapes and parameter counts. Print it to see it."""
        from mnistlm.models.summary import summarize_members
        from mnistlm.spec.layer_table import LayerTables

        return LayerTables(summarize_members(self.model))

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of the scores."""
        return self.model.classes

    @property
    def spec(self) -> dict[str, Any]:
        """The spec, with every default filled in, as a dict that `train` accepts."""
        return spec_to_dict(require_single_model(self.model, "`spec`").net.spec)

    @property
    def tensors(self) -> Tensors:
        """Copies of the weights, named and shaped as in the model file."""
        model = require_single_model(self.model, "`tensors`")
        return {name: tensor.copy() for name, tensor in model.tensors.items()}

    @property
    def masks(self) -> Tensors:
        """A bool array for each tensor: False where a connection is absent or was pruned."""
        model = require_single_model(self.model, "`masks`")
        return {name: mask.copy() for name, mask in model.trainable_masks.items()}

    def predict(self, images: Any, **options: Any) -> Prediction:
        """Classify one image or many: arrays, tensors, Pillow images or paths.

        Raises InputError if a file cannot be read.
        """
        model = self.model
        if type(images) is np.ndarray and images.dtype is UINT8 and not options:
            # One image that needs no preprocessing skips the loader, which would dominate its time.
            config = model.preparation
            batch = images[None] if images.shape == config.shape else images
            if batch.shape == (1, *config.shape) and is_preprocessed(batch, config):
                return Prediction(model.predict_scores(batch, 1), model.classes)
        data_options = DataOptions.from_keywords(options)
        return self.classify(self._data_loader.load_inputs_or_raise(images, data_options))

    def inputs(self, images: Any, **options: Any) -> PredictionInputs:
        """Preprocess images as `predict` does. Unreadable files are listed in `problems`."""
        return self._data_loader.load_inputs(images, DataOptions.from_keywords(options))

    def classify(self, inputs: PredictionInputs) -> Prediction:
        """Classify the result of `inputs`."""
        scores = self.model.predict_scores(inputs.images, self.threads)
        is_blank = find_blank_images(inputs.images, self.model.preparation)
        if inputs.several.any():
            self._diagnostic_logger.log_once([MultipleCharactersFound()])
        return Prediction(scores, self.classes, is_blank, inputs.several, inputs.notes)

    def load_split(
        self, data: Data = None, split: str | None = None, **options: Unpack[DataKeywords]
    ) -> ClassificationSplit:
        """Load a split as `evaluate` does: preprocessed `images`, and class indices as `labels`."""
        return self._data_loader.load_split(data, split, DataOptions.from_keywords(options))

    def evaluate(
        self,
        data: Data | np.ndarray = None,
        labels: Any = None,
        *,
        split: str | None = None,
        **options: Any,
    ) -> "Evaluation | SequenceEvaluation":
        """Count the errors on a dataset, or on an array of images and their `labels`.

        `split` is "test", "validation", "train" or "all". The default is the first that exists of:
        the test split, the validation split, the part that training held out, and everything.

        A CTC model takes images of lines with their text, or synthesizes lines from single
        characters, and gives line and character error rates.
        """
        from mnistlm.training.tasks import get_task

        if hasattr(data, "__array__") and labels is None:
            raise InputError("evaluate needs labels for the images")
        source, data_options = _parse_data_arguments(data, labels, options)
        samples = self._data_loader.load_split(source, split, data_options)
        evaluation = get_task(self.model.members[0].net).evaluate(self.model, samples, self.threads)
        self._diagnostic_logger.log(evaluation.diagnostics)
        blank_count = int(find_blank_images(samples.images, self.model.preparation).sum())
        if blank_count:
            self._diagnostic_logger.log([BlankImagesEvaluated(blank_count)])
        return evaluation.result

    def read(
        self, pictures: Any, pattern: str | None = None, *, turn: float | None = None
    ) -> "list[Page]":
        """Detect and recognize the lines of text in one image or many, and return a Page for each.

        Args:
            pictures: Paths, arrays or Pillow images. A directory stands for its images, and a
                TIFF file for its pages. A file that cannot be read raises InputError.
            pattern: A regular expression. Each line is decoded as the most probable match.
            turn: Degrees to rotate each page clockwise. By default the orientation is detected.

        Inferred corrections and unread regions are logged as warnings, and kept in the Page.
        """
        pages = []
        for page in self.read_each(pictures, pattern, turn=turn):
            if page.error:
                raise InputError(page.error)
            pages.append(page)
        return pages

    def read_each(
        self, pictures: Any, pattern: str | None = None, *, turn: float | None = None
    ) -> "Iterator[Page]":
        """Like `read`, but lazy. An unreadable file gives a Page with an `error` and no lines."""
        from mnistlm.ocr.predictor import OcrPredictor
        from mnistlm.ocr.sources import collect_sources

        predictor = OcrPredictor.from_model(self.model, self.threads, pattern, turn)
        return map(_log_page_notes, predictor(collect_sources(pictures)))

    def with_tensors(self, named: Mapping[str, Any], *, pruned: bool | None = None) -> Self:
        """Return a new float model, in which the arrays or PyTorch tensors `named` are replaced.

        A weight outside `masks` stays zero. `pruned=True` also marks the zeros among the new
        weights as pruned, so that training keeps them zero. `pruned=False` unmarks all of them.
        """
        from mnistlm.interop.state_dict import to_float32_array

        model = self._get_float_model("`with_tensors`")
        tensors = {name: to_float32_array(values, name) for name, values in named.items()}
        new_model, diagnostics = replace_tensors(model, tensors, pruned)
        self._diagnostic_logger.log_once(diagnostics)
        return type(self)(new_model, self.threads, self.metadata)

    def activations(self, images: Any, layers: str | Sequence[str] = (), **options: Any) -> Tensors:
        """Return the outputs of `layers`, by default all, for images as `predict` takes them.

        Each is [image, channel, row, column], or [image, unit] for a dense layer. "input" is the
        first layer's input. The last layer's are logits, and an rbf layer has none.
        """
        model = self._get_float_classifier("`activations`")
        inputs = self._data_loader.load_inputs_or_raise(images, DataOptions.from_keywords(options))
        layer_names = [layers] if isinstance(layers, str) else layers
        return compute_activations(model, inputs.images, layer_names, self.threads)

    def gradient(
        self,
        data: Data | np.ndarray = None,
        labels: Any = None,
        *,
        per_pattern: bool = False,
        **options: Any,
    ) -> Tensors:
        """Return the mean loss's gradient by tensor name, on arrays or a dataset's training split.

        The loss is the one that `evaluate` reports: without augmentation, dropout, label smoothing
        or penalties. With `per_pattern`, each array has a leading axis of per-sample gradients.
        """
        from mnistlm.curvature.gradients import compute_mean_gradient, compute_per_sample_gradients

        model = self._get_float_classifier("`gradient`")
        images, targets = self._data_loader.load_samples(
            *_parse_data_arguments(data, labels, options)
        )
        if targets is None:
            raise InputError("a gradient depends on the labels; give them with the images")
        samples = Samples.from_arrays(images, targets)
        if per_pattern:
            return compute_per_sample_gradients(model, samples)
        return compute_mean_gradient(model, samples, self.threads)

    def input_gradient(self, images: Any, labels: Any, **options: Any) -> np.ndarray:
        """Return the gradient of each image's own loss with respect to its pixels.

        `images` is an array or tensor of the model's size. The result is float32, with its shape
        and in its units: per gray level for uint8, and 255 times that for floats from 0 to 1. The
        loss is that of `gradient`.
        """
        from mnistlm.curvature.input_gradient import compute_input_gradient
        from mnistlm.imaging.arrays import to_array

        model = self._get_float_classifier("`input_gradient`")
        if is_path(images) or is_path(labels) or labels is None:
            raise InputError(
                "input_gradient takes an array of images and their labels, got "
                f"{type(images).__name__} and {type(labels).__name__}"
            )
        array = to_array(images)
        data_options = DataOptions.from_keywords(options)
        pair = array, np.atleast_1d(to_array(labels))
        _, targets = self._data_loader.load_samples(pair, data_options)
        assert targets is not None
        overrides = data_options.get_overrides()
        return compute_input_gradient(model, array, targets, overrides, self.threads)

    def curvature_operator(
        self,
        data: Data | np.ndarray = None,
        labels: Any = None,
        method: str = "gauss-newton",
        *,
        layer: str | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        **options: Any,
    ) -> "ParameterOperator":
        """Return a SciPy `LinearOperator` over the tensors, flattened in their order.

        `method` is "gauss-newton", which needs no labels, or "hessian" for the Hessian of the loss
        that `gradient` differentiates. Each product is exact, and is a pass over all the samples.
        "kronecker" is a cheap approximation of the former, with `factors` and `inverse(damping)`.
        The operator's `flatten` and `unflatten` convert between tensors and vectors.

        Args:
            layer: Restricts the operator to this layer's tensors: its diagonal block.
            cache_bytes: The limit on the activations that are kept between products. Samples beyond
                it repeat their forward pass in each product, with identical results.
        """
        from mnistlm.curvature.kronecker import KroneckerOperator
        from mnistlm.curvature.linear_operator import CurvatureOperator
        from mnistlm.curvature.matrices import MATRIX_TYPES, look_up_method
        from mnistlm.curvature.parameter_vector import select_layer_masks

        model = self._get_float_classifier("`curvature_operator`")
        matrix_type = look_up_method(method, {**MATRIX_TYPES, "kronecker": None})
        masks = select_layer_masks(model, layer)
        images, targets = self._data_loader.load_samples(
            *_parse_data_arguments(data, labels, options)
        )
        if matrix_type and matrix_type.requires_labels and targets is None:
            raise InputError("the Hessian depends on the labels; give them with the images")
        samples = Samples.from_arrays(images.copy(), targets)  # the caller may reuse its array
        if matrix_type is None:
            return KroneckerOperator(model, samples, masks, self.threads)
        return CurvatureOperator(matrix_type, model, samples, masks, self.threads, cache_bytes)

    def hessian(
        self,
        data: Data | np.ndarray = None,
        labels: Any = None,
        *,
        patterns: int | None = None,
        seed: int = 0,
        distort: bool | None = None,
        method: str = "lecun",
        eigenvalues: int = 0,
        layer: str | None = None,
        density: bool | None = None,
        **options: Any,
    ) -> "CurvatureAnalysis":
        """Measure the curvature's diagonal, and optionally its spectrum.

        Arrays are used as given: all of them, without augmentation. From a dataset on disk, 500
        training samples are drawn and augmented as in training.

        Args:
            patterns: The number of samples to draw, in place of those defaults.
            seed: The seed of the sampling and the augmentation.
            distort: Whether to augment the samples, in place of those defaults.
            method: "lecun", the approximation that training uses; "gauss-newton", which is exact;
                or "hessian", which gives the true Hessian's eigenvalues and needs labels.
            eigenvalues: How many of the largest to find, and for "hessian" of the smallest too.
            layer: Restricts the spectrum to this layer's weights.
            density: Whether to estimate the spectral density; by default only for "hessian".
        """
        from mnistlm.curvature.analysis import analyze_curvature
        from mnistlm.curvature.session import select_random_samples
        from mnistlm.curvature.spectrum import SpectrumConfig

        model = self._get_float_classifier("hessian")
        source, data_options = _parse_data_arguments(data, labels, options)
        is_on_disk = source is None or is_path(source)
        if patterns is None and is_on_disk:
            patterns = DEFAULT_HESSIAN_SAMPLE_COUNT
        if distort is None:
            distort = is_on_disk
        images, targets = self._data_loader.load_samples(source, data_options, patterns)
        sample_count = len(images) if patterns is None else patterns
        samples = select_random_samples(images, sample_count, seed, targets)
        spectrum_config = SpectrumConfig(eigenvalues, layer, density)
        return analyze_curvature(model, samples, method, distort, self.threads, spectrum_config)

    def prune(
        self,
        sparsity: float,
        data: Data = None,
        *,
        criterion: str = "obs",
        structured: bool = False,
        rounds: int | None = None,
        epochs: int | None = None,
        validation: int | None = None,
        seed: int = 0,
        shrink: bool = True,
        on_round: Callable[["PruningRound"], None] = lambda result: None,
        **options: Unpack[DataKeywords],
    ) -> Self:
        """Return a float model without the fraction `sparsity` of the nonzero parameters.

        Args:
            criterion: "obs" (Optimal Brain Surgeon, which also refits the remaining weights, so
                that `epochs=0` works well), "obd" (Optimal Brain Damage), "magnitude" or "random".
            structured: Removes whole convolution kernels and units.
            rounds: Of removal and retraining. By default, a higher sparsity gets more.
            epochs: Of retraining on the training split, in each round.
            validation: Scores each round on this many samples, held out of the training split.
                By default the rounds are scored on a split that the model was not trained on.
            shrink: False keeps unused channels and units, so that every tensor keeps its shape.
            on_round: Called with the result of each round, first with that of the unpruned model.
        """
        from mnistlm.compression.pruning import Pruner

        pruner = Pruner(sparsity, criterion, structured, rounds, epochs, validation, seed, shrink)
        model = self._get_float_classifier("prune")
        train_split, holdout = self._data_loader.load_train_and_holdout(
            data, DataOptions.from_keywords(options)
        )
        pruned, _ = pruner.prune_model(model, train_split, self.threads, on_round, holdout)
        return type(self)(pruned, self.threads, self.metadata)

    def quantize(
        self, bits: int = 8, data: Data = None, *, seed: int = 0, **options: Unpack[DataKeywords]
    ) -> Self:
        """Return an integer model, with weights of 8, 4 or 2 `bits` and 8-bit activations.

        It is calibrated on samples that `seed` draws from the training split. Its `quantization`
        has the errors before and after, on a split that was not trained on if there is any.
        """
        from mnistlm.compression.calibration import CalibrationData
        from mnistlm.compression.quantization import quantize_model, validate_bits
        from mnistlm.evaluation.comparison import compare_errors

        model = self._get_single_classifier("quantize")
        bit_width = validate_bits(bits)
        train_split, holdout = self._data_loader.load_train_and_holdout(
            data, DataOptions.from_keywords(options)
        )
        calibration = CalibrationData(train_split.images, seed, self.threads)
        quantized = quantize_model(model, bit_width, calibration)
        comparison = compare_errors(model, quantized, holdout or train_split, self.threads)
        return type(self)(quantized, self.threads, self.metadata, quantization=comparison)

    def to_torch(self) -> "TorchNet":
        """Return a `torch.nn.Module` with a copy of the weights, in evaluation mode.

        It takes preprocessed images [N, channels, height, width], as uint8 or as floats from 0 to
        1, and returns logits [N, classes]. `with_tensors` accepts its `state_dict`.
        """
        model = self._get_float_classifier("`to_torch`")
        with require_extra("torch"):
            from mnistlm.interop.torch_export import TorchNet

        return TorchNet(model.net, model.tensors, model.trainable_masks).eval()

    def export(
        self, path: PathLike, data: Data = None, **options: Unpack[DataKeywords]
    ) -> dict[str, Any]:
        """Write ONNX, TFLite or C, by the suffix of `path`. Return the values of `export --json`.

        NAME.c gets a header NAME.h, and predicts the same classes as the model. NAME.onnx and
        NAME.tflite are written only after their runtime has reproduced the predictions. TFLite
        and quantized ONNX are verified on `data`, or on random images if the run's is unavailable.
        """
        from mnistlm.interop.export import export_model
        from mnistlm.interop.verification import VerifiedOnRandomImages

        data_options = DataOptions.from_keywords(options)

        def load_images(max_count: int) -> np.ndarray | None:
            try:
                return self._data_loader.load_split(data, None, data_options, max_count).images
            except InputError as error:
                if data is not None or data_options != DataOptions():
                    raise
                self._diagnostic_logger.log([VerifiedOnRandomImages(str(error))])
                return None

        summary, diagnostics = export_model(self.model, Path(path), load_images)
        self._diagnostic_logger.log(diagnostics)
        return summary

    def save(self, path: PathLike) -> None:
        """Write the model file. An existing file is replaced only if it is a model too."""
        check_writable(Path(path), MODEL_FORMAT)
        save_model(self.model, Path(path))

    @property
    def _data_loader(self) -> ModelDataLoader:
        return ModelDataLoader(self.model, self.metadata, self._diagnostic_logger)

    def _get_single_classifier(self, operation: str) -> Model:
        """Return the model, or raise InputError if it is an ensemble or a CTC model."""
        require_classifier(self.model, operation)
        return require_single_model(self.model, operation)

    def _get_float_classifier(self, operation: str) -> Model:
        """Like `_get_float_model`, but also raise InputError for a CTC model."""
        require_classifier(self.model, operation)
        return self._get_float_model(operation)

    def _get_float_model(self, operation: str) -> Model:
        """Return the model with float weights, or raise InputError if it is an ensemble."""
        model = require_single_model(self.model, operation)
        if isinstance(model, QuantizedModel):
            self._diagnostic_logger.log_once([ModelDequantized(operation)])
        return dequantize_model(model)


def _parse_data_arguments(
    data: Any, labels: Any, options: Mapping[str, Any]
) -> tuple[Any, DataOptions]:
    """Return the data source and options. `labels` is a label file, or the labels of `data`."""
    if labels is None or is_path(labels):
        return data, DataOptions.from_keywords({**options, "labels": labels})
    if data is None:  # as in evaluate(images=x, labels=y)
        raise InputError("labels in memory need an array of images as the first argument")
    return (data, labels), DataOptions.from_keywords(options)


def _log_page_notes(page: "Page") -> "Page":
    """Log what was inferred about `page`, and return it."""
    if page.blank:
        logger.warning(f"{page.source} is blank: no characters were found.")
    elif page.notes:
        logger.warning(f"{page.source}: {'; '.join(page.notes)}.")
    return page


def load_recogniser(path: PathLike, threads: int | None = None) -> Recogniser:
    """Load one run directory or model file, with its run's metadata if there is any."""
    model = load_model(path)
    return Recogniser(model, threads, find_run_metadata(find_model_file(path), model))

"""What an import assumed about a network, for the user to confirm or override."""

from collections.abc import Mapping

from mnistlm.imaging.pixel_range import format_pixel_range
from mnistlm.utils.diagnostics import Diagnostic
from mnistlm.utils.formatting import format_count, format_list, format_shape

SUSPICIOUS_ERROR_RATE = 0.05  # above this, the import's assumptions may be wrong


class ModulesMatched(Diagnostic, frozen=True):
    assignments: Mapping[str, str]  # module names by layer, as `--map` takes them

    def format_message(self) -> str:
        pairs = ", ".join(f"{layer}={modules}" for layer, modules in self.assignments.items())
        return f"Layers (--map overrides): {pairs}"


class BatchNormFolded(Diagnostic, frozen=True):
    epsilon: float

    def format_message(self) -> str:
        return (
            f"Batch normalization is folded into the weights, with --epsilon {self.epsilon:g}. "
            "Each one after a + is assumed to precede its layer's activation."
        )


class InputRangeAssumed(Diagnostic, frozen=True):
    input_range: tuple[float, float]

    def format_message(self) -> str:
        return (
            f"The net gets pixels as {format_pixel_range(self.input_range)}. If it was trained on "
            "another range, give --mean and --std."
        )


class NormalizationLayerAdded(Diagnostic, frozen=True):
    layer: str

    def format_message(self) -> str:
        return f"A frozen layer '{self.layer}' is inserted first, to scale each channel."


class MnistAssumed(Diagnostic, frozen=True):
    def format_message(self) -> str:
        return "The net is assumed to classify MNIST's digits. If not, give --data or --classes."


class ClassesNumbered(Diagnostic, frozen=True):
    def format_message(self) -> str:
        return "The classes are numbered from 0. --data or --classes names them."


class ClassesReordered(Diagnostic, frozen=True):
    classes: tuple[str, ...]
    is_declared: bool  # by the dataset; otherwise they are sorted as text

    def format_message(self) -> str:
        order = "the order that the dataset declares" if self.is_declared else "ImageFolder's order"
        return f"The classes are taken in {order}: {format_list(self.classes)}"


class ClassesRenamed(Diagnostic, frozen=True):
    new_names: Mapping[str, str]

    def format_message(self) -> str:
        pairs = [f"{old}={new}" for old, new in self.new_names.items()]
        return f"The dataset's classes are renamed: {format_list(pairs)}"


class GraphInputRangeAssumed(Diagnostic, frozen=True):
    input_range: tuple[float, float]

    def format_message(self) -> str:
        return (
            f"The graph's input is assumed to be pixels as {format_pixel_range(self.input_range)}. "
            "If it was trained on another range, give --input-range, or --mean and --std."
        )


class InputReshaped(Diagnostic, frozen=True):
    shape: tuple[int, int, int]  # (channels, height, width)
    is_channels_last: bool

    def format_message(self) -> str:
        channels, *size = self.shape
        order = "interleaved" if self.is_channels_last else "planar"
        color = "greyscale" if channels == 1 else f"{order} RGB"
        return f"The graph's input is read as {format_shape(size)} {color} images."


class BinaryOutputExpanded(Diagnostic, frozen=True):
    def format_message(self) -> str:
        return "The graph has one output, which is taken as the logit of the second of two classes."


class GraphVerified(Diagnostic, frozen=True):
    layer_count: int
    difference: float  # the largest in any logit, relative to the largest logit

    def format_message(self) -> str:
        return (
            f"The graph became {format_count(self.layer_count, 'layer')}. On random images, their "
            f"logits differ from ONNX Runtime's by at most {self.difference:.1e} of the largest."
        )


class ImportCheck(Diagnostic, frozen=True):
    """An imported model's errors. Weights also fit a spec with the wrong activation or pooling."""

    error_count: int
    sample_count: int

    def format_message(self) -> str:
        error_rate = self.error_count / self.sample_count
        message = (
            f"As a check: {self.error_count:,} errors in {self.sample_count:,} images "
            f"({error_rate:.2%})."
        )
        if error_rate > SUSPICIOUS_ERROR_RATE:
            message += (
                " If the original made fewer, check the pixels' scale, the classes' order, and the "
                "activations and pools of a spec that you wrote."
            )
        return message

"""Every key of a spec, with its type, range and default. The layers' keys are in `layers/`.

docs/spec.md documents each key.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from mnistlm.spec.losses import LossName
from mnistlm.spec.values import (
    MAX_IMAGE_SIDE,
    MAX_LAYERS,
    Activation,
    FiniteFloat,
    Fraction,
    FractionBelowOne,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Section,
    Size2d,
)

DEFAULT_MAX_STEP = 0.003  # `train.max_step` of the "diagonal-lm" optimizer


class Input(Section, frozen=True):
    """The `input` table: the shape and scaling of the network's input."""

    size: Size2d = (28, 28)
    channels: Literal[1, 3] = 1
    range: tuple[FiniteFloat, FiniteFloat] = (0.0, 1.0)  # the inputs for pixel values 0 and 255
    deslant: bool = False


class Train(Section, frozen=True):
    """The `[train]` table: optimizer, learning rate schedule and regularization."""

    epochs: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    effort: Annotated[float, Meta(gt=0, le=100_000)] = 10.0  # epochs on 60,000 samples
    batch_size: Annotated[int, Meta(ge=1, le=65_536)] = 64
    seed: NonNegativeInt = 0
    validation: NonNegativeInt | FractionBelowOne = (
        0  # a count or a fraction of samples to hold out
    )
    keep_best: bool = False  # the result is the epoch with the fewest validation errors
    early_stopping: NonNegativeInt = 0  # epochs without fewer validation errors; 0 never stops
    optimizer: Literal["diagonal-lm", "kronecker-lm", "sgd", "adam"] = "diagonal-lm"
    rate: PositiveFloat | None = None  # the peak learning rate
    momentum: FractionBelowOne = 0.9
    centre: bool | None = None  # read it through `Spec.uses_centering`
    max_step: NonNegativeFloat | None = None  # read it through `Spec.max_step`
    schedule: Literal["linear", "cosine", "constant", "exponential", "steps"] = "linear"
    warmup: Fraction = 0.02
    decay: Fraction = 0.5
    decay_patterns: Annotated[int, Meta(ge=1, le=1 << 62)] = 600_000  # samples between decays
    min_rate: NonNegativeFloat = 0.0
    steps: tuple[tuple[NonNegativeInt, NonNegativeFloat], ...] = ()  # (epoch, rate multiplier)
    weight_decay: FractionBelowOne = 0.0  # per step; not multiplied by `rate`
    l1: NonNegativeFloat = 0.0
    l2: NonNegativeFloat = 0.0
    label_smoothing: FractionBelowOne = 0.0
    init: Literal["auto", "uniform", "normal", "uniform-fan-in", "normal-fan-in"] = "auto"
    init_scale: Annotated[float, Meta(gt=0, le=1e3)] = 1.0
    batch_norm: bool = False
    balance: bool = True  # oversample rare classes
    divergence_check: bool = True
    rescue: bool = True  # after divergence, roll back and lower the learning rate
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    skip: Fraction = 0.0  # of the mean loss; a sample at or below it is not backpropagated
    asynchronous: bool = False

    @property
    def selects_epoch(self) -> bool:
        """Whether validation errors decide which epoch's weights are the result."""
        return self.keep_best or self.early_stopping > 0


class Hessian(Section, frozen=True):
    """The `[hessian]` table: the curvature estimates of "diagonal-lm" and "kronecker-lm"."""

    patterns: PositiveInt = 500  # samples per estimate
    per_epoch: Annotated[int, Meta(ge=1, le=10_000)] = 1
    damping: Annotated[float, Meta(ge=1e-12, le=1e12)] | Literal["auto"] = 0.005  # "diagonal-lm"
    factors: bool = True  # false is the control of "kronecker-lm"
    factor_damping: Annotated[float, Meta(ge=1e-6, le=1e6)] = 0.03  # of a factor's mean diagonal
    severity: Annotated[float, Meta(ge=0, le=10)] = 1.0  # multiplies `distort.severity`


class Distort(Section, frozen=True):
    """The `[distort]` table: data augmentation."""

    severity: Annotated[float, Meta(ge=0, le=10)] = 1.0  # multiplies every magnitude below
    rotation: Annotated[float, Meta(ge=0, le=180)] = 10.0  # degrees
    scale: FractionBelowOne = 0.1
    shear: Fraction = 0.0  # columns per row
    shift: Annotated[float, Meta(ge=0, le=MAX_IMAGE_SIDE)] = 1.0  # pixels
    # `train` decides these two from the data if they are None. Elsewhere None is "black" and False.
    border: Literal["black", "reflect"] | None = None  # what lies outside the input
    integer_shift: bool | None = None  # round the shift to whole pixels
    elastic_sigma: Annotated[float, Meta(ge=0.5, le=MAX_IMAGE_SIDE)] = 4.0  # pixels
    elastic_alpha: NonNegativeFloat = 20.0  # pixels
    elastic_kernel: Annotated[int, Meta(ge=0, le=MAX_IMAGE_SIDE)] = 0  # pixels; 0 is untruncated
    flip: bool = False
    brightness: Fraction = 0.0
    contrast: Fraction = 0.0
    thickness: Fraction = 0.0
    erase: Annotated[float, Meta(ge=0, le=MAX_IMAGE_SIDE)] = 0.0  # side of the square, in pixels
    fade: Fraction = 0.5  # the final fraction of augmented epochs over which severity falls to 0
    clean_epochs: NonNegativeInt = 0
    european_ones: Fraction = 0.0


class Strings(Section, frozen=True):
    """The `[strings]` table: the training lines of a CTC network."""

    data: Literal["auto", "lines", "characters"] = "auto"
    per_epoch: Annotated[int, Meta(ge=1, le=100_000_000)] = 10_000  # lines
    numbers: bool = False  # synthesize NUMBER_CLASSES from drawn and printed glyphs
    replay: FractionBelowOne = 0.3  # the fraction of synthetic lines in fine-tuning on real ones
    unlabelled: str | None = None  # characters that fine-tuning and confidence scores ignore
    touching: Fraction = 0.4
    slant: Annotated[float, Meta(ge=0, le=60)] = 30.0  # degrees
    ruling: Fraction = 0.35
    texture: Fraction = 0.5


class Spec(Section, frozen=True, kw_only=True):
    """A whole spec: the architecture and its training configuration."""

    input: Input = Input()
    activation: Activation | None = None
    loss: LossName | None = None
    targets: tuple[FiniteFloat, FiniteFloat] | None = None  # read it through `Net.targets`
    rubbish: NonNegativeFloat = 1.0  # the distance of the "map" loss's reject class
    layers: Annotated[tuple[Any, ...], Meta(min_length=1, max_length=MAX_LAYERS)]  # Layers
    tables: dict[str, str] = field(default_factory=dict)
    train: Train = Train()
    hessian: Hessian = Hessian()
    distort: Distort = Distort()
    strings: Strings | None = None  # only for the loss "ctc"

    @property
    def uses_curvature(self) -> bool:
        """Whether the optimizer estimates the curvature as it trains."""
        return self.train.optimizer in ("diagonal-lm", "kronecker-lm")

    @property
    def uses_relative_damping(self) -> bool:
        """Whether the damping is in proportion to the estimated curvature."""
        return self.train.optimizer == "kronecker-lm" or self.hessian.damping == "auto"

    @property
    def uses_centering(self) -> bool:
        """Whether each layer is trained on its inputs minus their means."""
        return self.uses_curvature if self.train.centre is None else self.train.centre

    @property
    def max_step(self) -> float:
        """The bound on a weight's change in one step at the peak rate; 0 means unbounded."""
        if self.train.max_step is not None:
            return self.train.max_step
        return DEFAULT_MAX_STEP if self.train.optimizer == "diagonal-lm" else 0.0

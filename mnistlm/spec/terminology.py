"""Hints for a spec that uses PyTorch's or Keras's word for one of our keys or values."""

import re
from collections.abc import Collection

from msgspec.structs import fields

from mnistlm.errors import format_suggestion
from mnistlm.spec.schema import Distort, Hessian, Input, Strings, Train
from mnistlm.spec.values import Section

SECTIONS: dict[str, type[Section]] = {
    "input": Input,
    "train": Train,
    "hessian": Hessian,
    "distort": Distort,
    "strings": Strings,
}
# Our key or value, and other libraries' words for it. A dotted key belongs to that section.
SYNONYMS = {
    # Layer keys
    "maps": "out_channels filters channels num_filters n_filters feature_maps out_features units",
    "units": "out_features neurons hidden_size hidden_units num_units size maps filters",
    "kernel": "kernel_size pool_size filter_size ksize size",
    "stride": "strides",
    "dilation": "dilation_rate",
    "padding": "pad",
    "bias": "use_bias",
    "frozen": "trainable requires_grad freeze",
    "rate": "p probability dropout",
    "activation": "act nonlinearity",
    # Layer types
    "conv": "Conv2d Conv1d convolution DepthwiseConv2D",
    "dense": "Linear fc fully_connected",
    "max-pool": "MaxPool2d MaxPooling2D maxpool pool",
    "average-pool": "AvgPool2d AveragePooling2D avgpool mean_pool",
    "global-average-pool": "AdaptiveAvgPool2d GlobalAveragePooling2D gap",
    "concat": "cat Concatenate",
    "multiply": "mul",
    "add": "residual skip sum",
    # Activations, losses, optimizers and schedules
    "logistic": "sigmoid",
    "silu": "swish",
    "leaky-relu": "LeakyReLU lrelu",
    "linear": "identity none softmax LinearLR",
    "squared-error": "mse MSELoss mean_squared_error l2",
    "cross-entropy": "CrossEntropyLoss categorical_crossentropy sparse_categorical_crossentropy",
    "binary-cross-entropy": "bce BCELoss BCEWithLogitsLoss binary_crossentropy",
    "adam": "adamw",
    "kronecker-lm": "kfac shampoo",
    "cosine": "CosineAnnealingLR cosine_decay",
    "exponential": "ExponentialLR StepLR",
    "steps": "MultiStepLR",
    # Sections and their keys
    "distort": "augment augmentation augmentations transform transforms",
    "loss": "criterion",
    "input.size": "input_shape input_size image_size shape",
    "input.channels": "in_channels",
    "train.rate": "lr learning_rate",
    "train.min_rate": "min_lr eta_min",
    "train.schedule": "scheduler lr_scheduler lr_schedule",
    "train.decay": "gamma",
    "train.steps": "milestones",
    "train.warmup": "warmup_steps warmup_epochs warmup_ratio",
    "train.epochs": "num_epochs n_epochs max_epochs",
    "train.batch_size": "batch bs",
    "train.seed": "random_state random_seed",
    "train.validation": "validation_split val_split val",
    "train.early_stopping": "patience",
    "train.keep_best": "restore_best_weights save_best_only",
    "train.weight_decay": "wd",
    "train.batch_norm": "BatchNorm2d BatchNormalization batchnorm bn",
    "train.balance": "class_weight",
    "train.init": "initializer kernel_initializer",
    "distort.erase": "cutout random_erasing",
    "distort.flip": "hflip horizontal_flip random_flip",
    "distort.shift": "translate translation width_shift_range height_shift_range random_crop",
    "distort.rotation": "degrees rotate rotation_range",
    "distort.scale": "zoom zoom_range",
    "distort.border": "fill_mode padding_mode",
}


def suggest_spec_term(word: str, choices: Collection[str]) -> str:
    """Return the end of an error about `word`, which is not one of the valid `choices`.

    It prefers a synonym among the choices, then a key of another section, then a similar spelling.
    """
    terms = [term for term, words in SYNONYMS.items() if _normalize(word) in _split_words(words)]
    terms += [
        f"{name}.{word}"
        for name, section in SECTIONS.items()
        if any(field.name == word for field in fields(section))
    ]
    local_terms = [term.rpartition(".")[2] for term in terms]
    preferred = [term for term in local_terms if term in choices]
    preferred += [term for term in terms if "." in term]
    return format_suggestion(word, choices, preferred[0] if preferred else None)


def _normalize(word: str) -> str:
    return re.sub(r"[-_ ]", "", word).casefold()


def _split_words(text: str) -> list[str]:
    return [_normalize(word) for word in text.split()]

"""The PyTorch baseline for the `fast` preset: the fastest script found that reaches 100 errors.

python torch_race.py SEED [KEY=VALUE...]

It prints the error count on MNIST's test set, or with validation=1 on held-out training samples.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

DEFAULT_CONFIG = {
    "epochs": 1,
    "batch": 96,
    "rate": 0.012,
    "first": 12,  # channels of the first convolution
    "second": 32,
    "shift": 1,  # whether to augment by random shifts
    "validation": 0,
}
DATA_DIRECTORY = Path(__file__).parents[2] / "data"
INPUT_SIDE = 29
PIXEL_MEAN = 0.13
VALIDATION_START = 50_000  # index of the first held-out training sample
WARMUP_FRACTION = 0.2  # of the steps; the learning rate then decays linearly to 0
AUGMENTED_FRACTION = 0.8  # of the steps
EVALUATION_BATCH_SIZE = 500


def read_idx(name: str, header_size: int) -> Tensor:
    content = gzip.decompress((DATA_DIRECTORY / name).read_bytes())
    return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header_size).copy())


def load_split(prefix: str) -> tuple[Tensor, Tensor]:
    """Return uint8 images [N, 1, 31, 31], padded for random crops, and their labels."""
    images = read_idx(f"{prefix}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
    labels = read_idx(f"{prefix}-labels-idx1-ubyte.gz", 8).long()
    return nn.functional.pad(images, (2, 1, 2, 1)), labels


def crop_and_normalize(images: Tensor, top: int = 1, left: int = 1) -> Tensor:
    x = images[:, :, top : top + INPUT_SIDE, left : left + INPUT_SIDE] / 255 - PIXEL_MEAN
    return x.contiguous(memory_format=torch.channels_last)


def build_model(first_channels: int, second_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, first_channels, 5, 2),
        nn.ReLU(),
        nn.Conv2d(first_channels, second_channels, 5, 2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(25 * second_channels, 100),
        nn.ReLU(),
        nn.Linear(100, 10),
    ).to(memory_format=torch.channels_last)


def train_model(model: nn.Module, images: Tensor, labels: Tensor, config: dict) -> None:
    """Train by Adam without bias correction, written out since torch.optim is slow to import."""
    batches = []
    for _ in range(int(config["epochs"])):
        batches += torch.randperm(len(labels)).split(int(config["batch"]))
    weights = list(model.parameters())
    first_moments = [torch.zeros_like(weight) for weight in weights]
    second_moments = [torch.zeros_like(weight) for weight in weights]
    for step, indices in enumerate(batches):
        progress = (step + 0.5) / len(batches)
        # Shifts are the one augmentation that costs PyTorch almost nothing.
        is_augmented = config["shift"] and progress < AUGMENTED_FRACTION
        top, left = torch.randint(3, (2,)).tolist() if is_augmented else (1, 1)
        logits = model(crop_and_normalize(images[indices], top, left))
        loss = nn.functional.cross_entropy(logits, labels[indices], label_smoothing=0.05)
        gradients = torch.autograd.grad(loss, weights)
        rate_factor = min(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION))
        learning_rate = config["rate"] * rate_factor
        with torch.no_grad():
            torch._foreach_lerp_(first_moments, gradients, 0.1)
            torch._foreach_lerp_(second_moments, torch._foreach_mul(gradients, gradients), 0.01)
            denominators = torch._foreach_sqrt(second_moments)
            torch._foreach_add_(denominators, 1e-8)
            torch._foreach_addcdiv_(weights, first_moments, denominators, -learning_rate)


@torch.no_grad()
def count_errors(model: nn.Module, images: Tensor, labels: Tensor) -> int:
    batches = images.split(EVALUATION_BATCH_SIZE)
    predictions = torch.cat([model(crop_and_normalize(batch)).argmax(1) for batch in batches])
    return int((predictions != labels).sum())


def main() -> None:
    seed, *assignments = sys.argv[1:]
    overrides = (assignment.split("=") for assignment in assignments)
    config = DEFAULT_CONFIG | {key: float(value) for key, value in overrides}
    torch.manual_seed(int(seed))
    train_split = load_split("train")
    if config["validation"]:
        evaluation_split = tuple(tensor[VALIDATION_START:] for tensor in train_split)
        train_split = tuple(tensor[:VALIDATION_START] for tensor in train_split)
    else:
        evaluation_split = load_split("t10k")
    model = build_model(int(config["first"]), int(config["second"]))
    train_model(model, *train_split, config)
    print(count_errors(model, *evaluation_split))


if __name__ == "__main__":
    main()

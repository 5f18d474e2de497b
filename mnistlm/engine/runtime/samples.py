"""The input of a program: images, labels, and the order in which to process them."""

from dataclasses import dataclass, replace

import numpy as np

SPLITMIX64_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
SPLITMIX64_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
SPLITMIX64_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)


@dataclass(frozen=True)
class Samples:
    """An ordered selection from a dataset's arrays, like PyTorch's `Subset`. It copies no image."""

    images: np.ndarray  # C-contiguous uint8 [image, row, column], with a last axis of 3 for color
    indices: np.ndarray  # [sample]: the selected images, in processing order
    # [image] class indices; for CTC, int32 [image, entry] label lists (see `abi.END_OF_LIST`).
    labels: np.ndarray | None = None
    seed: int = 0  # with an image's index, it determines that image's augmentation and dropout

    @classmethod
    def from_arrays(cls, images: np.ndarray, labels: np.ndarray | None = None) -> "Samples":
        """Select every image, in order."""
        return cls(images, np.arange(len(images)), labels)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, selection: slice | np.ndarray) -> "Samples":
        return replace(self, indices=self.indices[selection])

    def split_into_chunks(self, size: int) -> list["Samples"]:
        """Return consecutive chunks of at most `size` samples."""
        return [self[start : start + size] for start in range(0, len(self), size)]

    def get_error_mask(self, predictions: np.ndarray) -> np.ndarray:
        """Return bool [sample]: whether each prediction (`abi.RESULT_PREDICTION`) is wrong."""
        assert self.labels is not None
        if self.labels.ndim == 1:
            return predictions != self.labels[self.indices]
        return predictions != 0  # the CTC kernel has already compared the texts

    def compute_rng_keys(self) -> np.ndarray:
        """Return int64 [sample]: the SplitMix64 hash of the seed and each image's index."""
        state = self.indices.astype(np.uint64) * SPLITMIX64_INCREMENT + np.uint64(self.seed)
        state = (state ^ (state >> 30)) * SPLITMIX64_FIRST_MULTIPLIER
        state = (state ^ (state >> 27)) * SPLITMIX64_SECOND_MULTIPLIER
        return (state ^ (state >> 31)).view(np.int64)

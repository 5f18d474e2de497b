"""Conversion of image files, arrays, tensors and Pillow images to a network's input.

An image is [H, W] if it is grayscale and [H, W, 3] if it is color; a batch has a leading axis N.
Preprocessed images are uint8. Pillow and SciPy are imported only when an image needs them, since
they would double the start-up time of a command on arrays.
"""

from mnistlm.imaging.config import MNIST_CONFIG, PreprocessConfig
from mnistlm.imaging.config_selection import has_blank_class
from mnistlm.imaging.image_file import ImageBatch, ImageFile
from mnistlm.imaging.preprocess import PreprocessResult, preprocess_images, preprocess_in_memory

__all__ = [
    "MNIST_CONFIG",
    "ImageBatch",
    "ImageFile",
    "PreprocessConfig",
    "PreprocessResult",
    "has_blank_class",
    "preprocess_images",
    "preprocess_in_memory",
]

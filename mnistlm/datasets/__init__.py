"""From a path or a pair of arrays to labeled, preprocessed splits, in four stages.

1. Discover (`discovery`): find the format and splits. `file_scan` sorts the files, with a reader
   in `readers/` for each format. `manifest_sources`, `image_directories` or `array_sources` builds
   the source, and `inventory` classes every other file as harmless or unexplained.
2. Read (`raw_dataset`): each split's stored images and labels.
3. Preprocess (`preprocessing`, `line_loader`): choose or apply a PreprocessConfig.
4. Split (`holdout`, `splits`): hold out a test split if there is none.

`dataset` runs the stages for training, `model_splits` for a trained model, and `inputs` for
prediction.
"""

from mnistlm.datasets.dataset import Dataset, ModelInputSpec, load_dataset
from mnistlm.datasets.description import DatasetDescription
from mnistlm.datasets.discovery import is_bundled
from mnistlm.datasets.inputs import PredictionInputs, load_prediction_inputs
from mnistlm.datasets.line_loader import LineConstraints
from mnistlm.datasets.model_splits import load_split, load_train_and_holdout
from mnistlm.datasets.options import Data, DataKeywords, DataOptions
from mnistlm.datasets.source import ALL, BUNDLED, TEST, TRAIN, VALIDATION
from mnistlm.datasets.splits import ClassificationSplit, split_holdout
from mnistlm.datasets.text_lines import TextLineSplit

__all__ = [
    "ALL",
    "BUNDLED",
    "TEST",
    "TRAIN",
    "VALIDATION",
    "ClassificationSplit",
    "Data",
    "DataKeywords",
    "DataOptions",
    "Dataset",
    "DatasetDescription",
    "LineConstraints",
    "ModelInputSpec",
    "PredictionInputs",
    "TextLineSplit",
    "is_bundled",
    "load_dataset",
    "load_prediction_inputs",
    "load_split",
    "load_train_and_holdout",
    "split_holdout",
]

"""Formats that are recognized but not read, each with advice on converting it."""

import re
from typing import NamedTuple

from mnistlm.datasets.names import get_suffix
from mnistlm.errors import InputError
from mnistlm.utils.file_io import InputFile


class UnsupportedFormat(NamedTuple):
    """Completes the message "<file> is <description>. <advice>"."""

    description: str
    advice: str


SAVE_ADVICE = "save the arrays with numpy.savez('data.npz', x=images, y=labels)."
PICKLE = UnsupportedFormat(
    "a Python pickle, which could run any code if it were opened",
    f"If you trust it, load it with pickle.load(file, encoding='latin1'), and {SAVE_ADVICE}",
)
TORCH = UnsupportedFormat(
    "a PyTorch file, which is a pickle", f"Load it with torch.load, and {SAVE_ADVICE}"
)
SPREADSHEET = UnsupportedFormat("a spreadsheet", "Save it as CSV UTF-8.")
ARCHIVE = UnsupportedFormat(
    "an archive other than zip or tar", "Unpack it, and give the directory."
)
JSON = UnsupportedFormat("JSON", "Write a CSV table of file names and labels, or of pixels.")
ARROW = UnsupportedFormat(
    "an Arrow file", "Write it as parquet, with Dataset.to_parquet or pyarrow."
)
R_DATA = UnsupportedFormat("an R data file", "Write it with write.csv.")
MEDICAL = UnsupportedFormat(
    "a medical image", f"Read it with pydicom or nibabel, and {SAVE_ADVICE}"
)
IMAGE = UnsupportedFormat("in an image format that is not read", "Convert it to PNG.")
LIBSVM = UnsupportedFormat(
    "in the sparse LIBSVM format",
    f"Read it with sklearn.datasets.load_svmlight_file, call toarray, and {SAVE_ADVICE}",
)
TFRECORD = UnsupportedFormat(
    "a TFRecord file", f"Read it with tensorflow_datasets.as_numpy, and {SAVE_ADVICE}"
)
LMDB = UnsupportedFormat("an LMDB database", f"Read it with the lmdb package, and {SAVE_ADVICE}")
PDF = UnsupportedFormat("a PDF", "Convert its pages to images, as with pdftoppm -png.")

FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".pkl", ".pickle", ".p", ".joblib"), PICKLE),
    **dict.fromkeys((".pt", ".pth"), TORCH),
    **dict.fromkeys((".xls", ".ods", ".numbers"), SPREADSHEET),
    **dict.fromkeys((".7z", ".rar", ".zst"), ARCHIVE),
    **dict.fromkeys((".json", ".ndjson"), JSON),
    **dict.fromkeys((".arrow", ".feather"), ARROW),
    **dict.fromkeys((".rds", ".rda", ".rdata"), R_DATA),
    **dict.fromkeys((".dcm", ".nii"), MEDICAL),
    **dict.fromkeys((".jp2", ".jxl", ".tga", ".pcx", ".psd", ".svg", ".exr", ".dng"), IMAGE),
    **dict.fromkeys((".cr2", ".nef", ".arw", ".ico"), IMAGE),
    ".tfrecord": TFRECORD,
    ".mdb": LMDB,
    ".pdf": PDF,
}
FORMAT_BY_SIGNATURE = (
    (re.compile(rb"\x80[\x02-\x05]|\([dl]p[01]\n|\(\(?cnumpy"), PICKLE),
    (re.compile(rb"[-+.\d]+( +\d+:[-+.\de]+){3}"), LIBSVM),
    (re.compile(rb"7z\xbc\xaf|Rar!"), ARCHIVE),
)


def make_unsupported_error(file: InputFile, file_format: UnsupportedFormat) -> InputError:
    """Return the error that names `file`, its format and the conversion."""
    return InputError(f"{file} is {file_format.description}. {file_format.advice}")


def reject_unsupported_format(file: InputFile, header: bytes) -> None:
    """Raise InputError if the suffix of `file`, or its `header`, is of an unsupported format."""
    by_signature = (match for pattern, match in FORMAT_BY_SIGNATURE if pattern.match(header))
    file_format = FORMAT_BY_SUFFIX.get(get_suffix(file.name)) or next(by_signature, None)
    if file_format:
        raise make_unsupported_error(file, file_format)

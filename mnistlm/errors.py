"""Exceptions whose message is shown to the user without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

MIN_SUGGESTION_SIMILARITY = 0.72  # difflib's ratio, from 0 to 1

# The optional dependencies of pyproject.toml. The project is not on PyPI and may be installed
# without a checkout, so an error names these instead of the extra.
EXTRA_REQUIREMENTS = {
    "onnx": ("onnx>=1.16", "onnxruntime>=1.19"),
    "tflite": ("ai-edge-litert>=2.5",),
    "formats": ("h5py>=3.11", "openpyxl>=3.1", "pyarrow>=16"),
    "sklearn": ("scikit-learn>=1.6",),
    "torch": ("torch>=2.6",),
    "cluster": ("dask[distributed]>=2024.8",),
}


class InputError(ValueError):
    """A spec, file or option is invalid. Commands exit with status 2."""


class RunError(RuntimeError):
    """An operation failed on valid input. Commands exit with status 1."""


class DivergedError(RunError):
    """Training diverged, and rollback was disabled or did not recover it."""


class StopTraining(Exception):
    """Raise it in a callback of `train` to end the run at an epoch boundary, and get the model."""


def format_suggestion(name: str, choices: Iterable[str], synonym: str | None = None) -> str:
    """Return the end of an error about an unknown `name`: a suggestion, then all choices.

    The suggestion is `synonym`, or else a choice with a similar spelling, if there is one.
    """
    valid_names = list(choices)
    names_by_casefold = {choice.casefold(): choice for choice in valid_names}
    matches = difflib.get_close_matches(
        name.casefold(), names_by_casefold, n=1, cutoff=MIN_SUGGESTION_SIMILARITY
    )
    if matches and not synonym:
        synonym = names_by_casefold[matches[0]]
    suggestion = f"Did you mean '{synonym}'? " if synonym else ""
    return f"{suggestion}Expected one of: {', '.join(valid_names)}."


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into a RunError with the command that installs `extra`'s packages."""
    try:
        yield
    except ModuleNotFoundError as error:
        # Double quotes protect `>` and `[` in POSIX shells, cmd.exe and PowerShell.
        requirements = " ".join(f'"{requirement}"' for requirement in EXTRA_REQUIREMENTS[extra])
        raise RunError(
            f"this feature needs the module '{error.name}', from the optional extra '{extra}'. "
            f"Run: pip install {requirements}"
        ) from None

"""The type of a file system path argument."""

import os
from typing import TypeGuard

PathLike = str | os.PathLike[str]


def is_path(value: object) -> TypeGuard[PathLike]:
    """Return whether `value` is a path, as opposed to in-memory data or None."""
    return isinstance(value, str | os.PathLike)

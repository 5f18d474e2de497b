"""The explicit connection list of a `connections` layer, and the files that store it."""

import re
from pathlib import Path

import numpy as np
from msgspec import Struct
from safetensors import SafetensorError, safe_open

from mnistlm.errors import InputError
from mnistlm.spec.values import MAX_UNITS

BIAS_SOURCE = -1  # the source index of a link from the constant 1
MAX_LINKS = 20_000_000
MAX_FILE_BYTES = 256 << 20
_LINK_PATTERN = re.compile(r"(?:bias|[0-9]{1,9}):[0-9]{1,9}")


class Wiring(Struct, frozen=True):
    """A sparse matrix in coordinate form, whose entries index a vector of shared weights."""

    links: np.ndarray  # int32 [link, (output unit, source unit or BIAS_SOURCE, weight index)]

    @property
    def unit_count(self) -> int:
        return int(self.links[:, 0].max()) + 1

    @property
    def weight_count(self) -> int:
        return int(self.links[:, 2].max()) + 1

    def validate_indices(self, input_count: int) -> None:
        """Raise InputError for any index out of range. The kernels do not check bounds."""
        links = self.links
        if links.dtype != np.int32 or links.shape[1:] != (3,):
            raise InputError(
                f"expected a wiring of int32 (unit, source, weight) rows, "
                f"got {links.dtype} of shape {links.shape}"
            )
        if not 0 < len(links) <= MAX_LINKS:
            raise InputError(f"expected a wiring of 1 to {MAX_LINKS:,} links, got {len(links):,}")
        column_ranges = (
            ("unit", 0, MAX_UNITS),
            ("source unit", BIAS_SOURCE, input_count),
            ("weight", 0, MAX_LINKS),
        )
        for indices, (description, start, stop) in zip(links.T, column_ranges, strict=True):
            is_invalid = (indices < start) | (indices >= stop)
            if is_invalid.any():
                row = is_invalid.argmax()
                raise InputError(
                    f"unit {links[row, 0]}: expected a {description} from 0 to {stop - 1}, "
                    f"got {indices[row]}"
                )


def read_wiring(path: Path, layer_name: str) -> Wiring:
    """Read a text file with one line per unit, or the layer `layer_name` of a model file."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MB")
        if path.suffix == ".safetensors":
            with safe_open(path, "numpy") as model_file:
                return Wiring(model_file.get_tensor(f"{layer_name}.wiring"))
        return _parse_wiring(path.read_text(encoding="utf-8-sig"), path)
    except (OSError, UnicodeDecodeError, SafetensorError) as error:
        raise InputError(f"cannot read the wiring in {path}: {error}") from None


def _parse_wiring(text: str, path: Path) -> Wiring:
    """Parse lines of `source:weight` tokens. `path` is for error messages."""
    links_by_unit: list[np.ndarray] = []
    for line_number, line in enumerate(text.splitlines(), 1):
        tokens = line.partition("#")[0].replace(",", " ").split()
        invalid_tokens = [token for token in tokens if not _LINK_PATTERN.fullmatch(token)]
        if invalid_tokens:
            raise InputError(
                f"{path}, line {line_number}: expected source:weight or bias:weight, "
                f"got {invalid_tokens[0][:40]!r}"
            )
        if tokens:
            numbers = " ".join(tokens).replace("bias", str(BIAS_SOURCE)).replace(":", " ").split()
            pairs = np.array(numbers, np.int32).reshape(-1, 2)
            unit_index = len(links_by_unit)
            links_by_unit.append(np.insert(pairs, 0, unit_index, axis=1))
    return Wiring(np.concatenate(links_by_unit) if links_by_unit else np.empty((0, 3), np.int32))

import shlex
import tomllib
from importlib import import_module
from pathlib import Path

import pytest

from mnistlm.errors import EXTRA_REQUIREMENTS, RunError, require_extra

DEVELOPMENT_EXTRAS = {"bench", "dev"}


def read_declared_extras():
    pyproject = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    return pyproject["project"]["optional-dependencies"]


def test_extra_requirements_cover_every_runtime_extra():
    assert EXTRA_REQUIREMENTS.keys() == read_declared_extras().keys() - DEVELOPMENT_EXTRAS


@pytest.mark.parametrize("extra", EXTRA_REQUIREMENTS)
def test_missing_extra_error_gives_command_that_needs_no_checkout(extra):
    with pytest.raises(RunError, match="'absent_module'") as error, require_extra(extra):
        import_module("absent_module")
    _, command = str(error.value).split("Run: ")
    assert shlex.split(command) == ["pip", "install", *read_declared_extras()[extra]]

import pytest


@pytest.fixture
def sweep_arguments(small_spec_path, digits_npz_path):
    """The command line of a sweep with two seeds."""
    return ["sweep", small_spec_path, "--data", digits_npz_path, "--seeds", 2]


@pytest.fixture
def read_model_files(tmp_path):
    """A function that returns the content of each model in a sweep's directory, by run name."""

    def read(sweep_directory):
        paths = (tmp_path / sweep_directory).glob("*-seed*/model.safetensors")
        return {path.parent.name: path.read_bytes() for path in paths}

    return read

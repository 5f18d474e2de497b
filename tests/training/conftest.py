from functools import partial

import pytest

import mnistlm


@pytest.fixture
def train_small_net(small_spec_path, digits_npz_path):
    """`mnistlm.train` with a small convolutional net and 2,000 digits."""
    return partial(mnistlm.train, small_spec_path, data=digits_npz_path)

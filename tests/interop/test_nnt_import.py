"""Importing the .nnt files of O'Neill's program."""

import struct

import numpy as np
import pytest
from helpers.model_files import count_loadable_files, generate_corruptions

import mnistlm
from mnistlm import InputError
from mnistlm.interop.nnt_import import read_nnt
from mnistlm.spec import load_net

BIAS_SOURCE = 0xFFFFFFFF


def encode_label(text):
    return struct.pack("<i", len(text.encode())) + text.encode()


def encode_nnt(layers):
    """Each layer is (for each unit, its (source, weight index) links; the weights)."""
    parts = [struct.pack("<di", 0.001, len(layers))]
    for units, weights in layers:
        parts += [encode_label("layér"), struct.pack("<ii", len(units), len(weights))]
        for links in units:
            parts += [encode_label(""), struct.pack("<i", len(links))]
            parts.append(np.array(links, "<u4").tobytes())
        parts += [encode_label("w") + struct.pack("<d", weight) for weight in weights]
    return b"".join(parts)


@pytest.fixture
def layers():
    """A 29×29 input and two randomly wired layers, each with 10 unused weights."""
    rng = np.random.default_rng(0)
    layers = [([[]] * 841, [])]
    for unit_count in (30, 10):
        source_count = len(layers[-1][0])
        units = []
        for unit in range(unit_count):
            sources = rng.integers(0, source_count, 25)
            weight_indices = rng.integers(0, 70, 25)
            units.append([(BIAS_SOURCE, unit), *zip(sources, weight_indices, strict=True)])
        layers.append((units, rng.normal(0, 0.2, 80)))
    return layers


@pytest.fixture
def assert_rejected(tmp_path):
    def assert_rejected(content, message):
        (tmp_path / "invalid.nnt").write_bytes(content)
        with pytest.raises(InputError, match=message):
            read_nnt(tmp_path / "invalid.nnt")

    return assert_rejected


def test_imported_net_follows_stored_indices(layers, mnist, run_cli_subprocess, tmp_path):
    (tmp_path / "net.nnt").write_bytes(encode_nnt(layers))
    run_cli_subprocess("import", "net.nnt", "--out", "imported")
    padded_image = np.pad(mnist.images[0], ((1, 0), (1, 0))).astype(float)
    values = ((255 - padded_image) / 128 - 1).ravel()
    for units, weights in layers[1:]:
        inputs = dict(enumerate(values)) | {BIAS_SOURCE: 1}
        sums = [sum(weights[index] * inputs[source] for source, index in links) for links in units]
        values = 1.7159 * np.tanh(2 / 3 * np.array(sums))
    scores = mnistlm.load(tmp_path / "imported").predict(mnist.images[0]).scores[0]
    np.testing.assert_allclose(scores, values, atol=1e-5)

    spec_text = run_cli_subprocess("describe", "imported", "--toml").stdout
    (tmp_path / "copy.toml").write_text(spec_text)
    assert load_net(tmp_path / "copy.toml").connection_count == 40 * 26


def test_import_rejects_malformed_file(layers, assert_rejected):
    content = encode_nnt(layers)
    assert_rejected(bytes.fromhex("d0cf11e0a1b11ae1") + content, "OLE container")
    assert_rejected(content[:8] + struct.pack("<i", 2**31 - 1) + content[12:], "2,?147,?483,?647")
    assert_rejected(content[:-3], "ends too early")


@pytest.mark.parametrize(
    ("link", "message"),
    [((30, 0), "source unit from 0 to 29"), ((0, 80), "weight index under 80")],
)
def test_import_rejects_index_out_of_range(layers, assert_rejected, link, message):
    output_units, _ = layers[2]
    output_units[0][1] = link
    assert_rejected(encode_nnt(layers), message)


def test_corrupted_file_imports_or_raises_input_error(layers, tmp_path):
    content = encode_nnt(layers)
    corruptions = generate_corruptions(content, 150, len(content))
    assert count_loadable_files(corruptions, tmp_path / "corrupted.nnt", read_nnt) < 100

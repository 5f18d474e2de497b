"""Loading spec files and presets, and the errors for invalid ones."""

import random
import tomllib

import pytest

from mnistlm.errors import InputError
from mnistlm.spec import PRESETS, load_net, load_spec, validate_net
from mnistlm.spec.lint import find_ineffective_settings
from mnistlm.spec.loader import parse_setting, spec_to_toml
from mnistlm.spec.validation import parse_spec
from mnistlm.spec.values import MAX_CHANNELS

SPEC = '''
input = { size = [12, 10] }
layers = [
  { name = "C1", type = "conv", maps = 3, kernel = 3 },
  { name = "C2", type = "conv", maps = 2, kernel = 3, connect = "ring" },
  { name = "out", type = "dense", units = 10, activation = "linear" },
]
[tables]
ring = """
X.
XX
.X
"""
[train]
epochs = 2
'''
WIRED_SPEC = 'input = { size = 2 }\nlayers = [{ name = "L", type = "connections", file = "w.txt" }]'


@pytest.fixture
def load_text(tmp_path):
    def load_text(text, **settings):
        (tmp_path / "net.toml").write_bytes(text.encode())
        return load_net(tmp_path / "net.toml", settings)

    return load_text


@pytest.mark.parametrize(
    ("preset", "parameter_count", "connection_count"),
    [
        ("oneill", 133_816, 341_224),
        ("lenet1989", 9_760, 64_660),
        ("lenet5", 60_000, 340_908),
        ("simard", 132_540, 305_580),
    ],
)
def test_classic_preset_has_published_size(preset, parameter_count, connection_count):
    net = load_net(preset)
    assert net.parameter_count == parameter_count
    assert net.connection_count == connection_count


def test_lenet5_has_published_connection_table():
    table = load_net("lenet5").nodes_by_name["C3"].connection_table
    input_channels = " ".join("".join(map(str, row.nonzero()[0])) for row in table)
    expected = "012 123 234 345 045 015 0123 1234 2345 0345 0145 0125 0134 1245 0235 012345"
    assert input_channels == expected


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_round_trips_through_toml(preset):
    spec = load_net(preset).spec
    assert parse_spec(tomllib.loads(spec_to_toml(spec))) == spec


def test_shapes_are_inferred(load_text):
    assert [node.shape for node in load_text(SPEC).nodes] == [(3, 10, 8), (2, 8, 6), (10, 1, 1)]


def test_listed_connection_table_equals_named_table(load_text):
    named = load_text(SPEC).nodes[1].connection_table
    listed = load_text(SPEC.replace('"ring"', "[[0, 1], [1, 2]]")).nodes[1].connection_table
    assert (named == listed).all()


def test_random_connection_table_uses_every_input(load_text):
    table = load_text(SPEC.replace('"ring"', "{ fan_in = 2, seed = 5 }")).nodes[1].connection_table
    assert table.sum(axis=1).tolist() == [2, 2]
    assert table.any(axis=0).all()


def test_loader_accepts_bom_and_crlf(load_text):
    assert load_text("\ufeff" + SPEC.replace("\n", "\r\n")).spec == load_text(SPEC).spec


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_fragments"),
    [
        ("maps = 3, kernel", "maps = 3, kernal", ["layer C1", "'kernal'", "mean 'kernel'"]),
        ('"linear"', '"liner"', ["layer out", "'liner'", "mean 'linear'"]),
        ('"dense"', '"dens"', ["layer out", "mean 'dense'"]),
        ("epochs", "epocs", ["[train]", "mean 'epochs'"]),
        ("[train]", "[trian]", ["mean 'train'"]),
        ('"ring" }', '"rign" }', ["layer C2", "mean 'ring'"]),
        ("XX\n", "XXX\n", ["layer C2", "row 2", "expected 2", "got 3"]),
        ("XX\n", "", ["layer C2", "expected 3 rows", "got 2"]),
        ("XX\n.X", "X.\nX.", ["layer C2", "output channel 1 has no input"]),
        ('"ring" }', "[[0], [3]] }", ["layer C2", "0 to 2", "[3]"]),
        ('"ring" }', "[[0], [1, 1]] }", ["layer C2", "distinct", "[1, 1]"]),
        ("maps = 2, kernel = 3", "maps = 2, kernel = 9", ["layer C2", "10×8", "9×9"]),
        ("maps = 3", "maps = 0", ["layer C1", "maps cannot be 0"]),
        ("maps = 3, ", "", ["layer C1", "'maps' is missing"]),
        ('"C2"', '"C1"', ["another layer has this name"]),
        ("epochs = 2", "rate = nan", ["rate cannot be nan"]),
        ("units = 10", "units = 4000000", ["layer out", "limit"]),
        ("epochs = 2", "epochs =\xa02", ["not valid TOML", "line 15", r"epochs =\xa02"]),
        ("epochs = 2", "x = " + "[" * 5000, ["not valid TOML"]),
        ("epochs = 2", "#" * (1 << 20), ["limit of 1 MB"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_spec_error_names_cause(load_text, old_text, new_text, expected_fragments):
    with pytest.raises(InputError) as error:
        load_text(SPEC.replace(old_text, new_text))
    for fragment in expected_fragments:
        assert fragment in str(error.value)


def test_settings_override_nested_keys(load_text):
    arguments = (
        "layers.C1.maps=3",
        "layers.out.activation=tanh",
        "input.size=[14, 14]",
        "hessian.damping=1",
        "train.divergence_check=false",
    )
    net = load_text(SPEC, **dict(map(parse_setting, arguments)))
    assert net.nodes[2].activation == "tanh"
    assert net.input_size == (14, 14)
    assert net.spec.hessian.damping == 1
    assert not net.spec.train.divergence_check


def test_preset_rate_scales_with_batch_size():
    preset = load_net("oneill").spec.train
    loaded = load_spec("oneill", {"train.batch_size": 1})
    train = loaded.net.spec.train
    assert train.rate == preset.rate / 32
    assert train.weight_decay == preset.weight_decay / 32
    assert loaded.retuned == {"train.rate": train.rate, "train.weight_decay": train.weight_decay}


def test_explicit_rate_is_not_rescaled():
    loaded = load_spec("oneill", {"train.batch_size": 1, "train.rate": 0.5})
    assert loaded.net.spec.train.rate == 0.5
    assert "train.rate" not in loaded.retuned


def test_load_spec_reports_written_keys_and_default_rate():
    values = tomllib.loads(SPEC)
    assert load_spec(values).retuned == {}
    loaded = load_spec(values, {"train.optimizer": "sgd"})
    assert loaded.written_keys == {"input.size", "tables.ring", "train.epochs"}
    assert loaded.retuned == {"train.rate": 0.03}


def test_ineffective_settings_are_reported_with_reason():
    assert find_ineffective_settings(load_net("fast")) == []
    (diagnostic,) = find_ineffective_settings(load_net("fast", {"train.decay": 0.1}))
    assert diagnostic.keys == ("train.decay",)
    assert diagnostic.reason == "train.schedule is 'linear'"


def test_validate_net_rejects_class_count_that_would_not_load():
    reader = load_net("reader")
    validate_net(reader.with_class_count(MAX_CHANNELS - 1))  # the blank is the last channel
    with pytest.raises(InputError, match=r"4,096 classes.*maps cannot be 4097"):
        validate_net(reader.with_class_count(MAX_CHANNELS))


def test_wiring_file_is_parsed_into_links(load_text, tmp_path):
    (tmp_path / "w.txt").write_text("# two units\n0:0 1:1 bias:2\r\n\n2:0, 3:1\n")
    links = load_text(WIRED_SPEC).nodes[0].wiring.links.tolist()
    assert links == [[0, 0, 0], [0, 1, 1], [0, -1, 2], [1, 2, 0], [1, 3, 1]]


@pytest.mark.parametrize(
    ("wiring_text", "message"),
    [("0:0\n4:1", "source unit from 0 to 3, got 4"), ("0:0\n1-1", "line 2")],
)
def test_invalid_wiring_file_is_rejected(load_text, tmp_path, wiring_text, message):
    (tmp_path / "w.txt").write_text(wiring_text)
    with pytest.raises(InputError, match=message):
        load_text(WIRED_SPEC)


def test_fuzzed_spec_loads_or_raises_input_error(load_text, tmp_path):
    rng = random.Random(0)
    odd_tokens = ["0", "-1", "1e99", "[]", "{}", '""', "true", "[[]]", "9" * 20, "[1, 2, 3]", "X"]
    rejected_count = 0
    for iteration in range(400):
        fuzzes_wiring = iteration % 4 == 0
        tokens = ("0:0 1:1 bias:2 \n 2:0 3:1" if fuzzes_wiring else SPEC).split(" ")
        for _ in range(rng.randint(1, 2)):
            index = rng.randrange(len(tokens))
            separator = "," if tokens[index].endswith(",") else ""
            tokens[index] = rng.choice(odd_tokens + tokens) + separator
        text = " ".join(tokens)
        (tmp_path / "w.txt").write_text(text)
        try:
            assert load_text(WIRED_SPEC if fuzzes_wiring else text).parameter_count > 0
        except InputError:
            rejected_count += 1
    assert 200 < rejected_count < 400

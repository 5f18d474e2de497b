"""`Recogniser`'s weights and conversions, and the public functions."""

import pickle

import numpy as np
import pytest
from helpers.random_networks import are_weights_identical

import mnistlm
from mnistlm import InputError

MAX_REPR_LENGTH = 130


@pytest.fixture
def model(trained_run_directory):
    return mnistlm.load(trained_run_directory)


def test_with_tensors_leaves_the_original_model_unchanged(model, mnist, caplog):
    batch = mnist.images[:100], mnist.labels[:100]
    tensors = model.tensors
    gradient = model.gradient(*batch)
    stepped = model.with_tensors({name: tensors[name] - 0.01 * gradient[name] for name in tensors})
    assert stepped.evaluate(*batch).loss < model.evaluate(*batch).loss
    recompiled = pickle.loads(pickle.dumps(stepped))  # shares no compiled program with `model`
    assert are_weights_identical(stepped.gradient(*batch), recompiled.gradient(*batch))
    assert are_weights_identical(model.gradient(*batch), gradient)
    assert are_weights_identical(model.tensors, tensors)
    assert not caplog.records


def test_with_tensors_copies_and_masks_its_argument(model, caplog):
    weight = np.ones_like(model.tensors["C2.weight"])
    changed = model.with_tensors({"C2.weight": weight})
    weight[:] = 2
    np.testing.assert_array_equal(changed.tensors["C2.weight"], model.masks["C2.weight"])
    assert "absent or pruned" in caplog.text


def test_with_tensors_rejects_invalid_tensors(model):
    weight = np.ones_like(model.tensors["C2.weight"])
    for tensors, message in (
        ({"C2.weights": weight}, "Did you mean 'C2.weight'"),
        ({"C2.weight": weight[1:]}, "of shape"),
        ({"C2.weight": weight * np.inf}, "NaN or infinity"),
        ({"C2.weight": "ones"}, "numbers"),
    ):
        with pytest.raises(InputError, match=message):
            model.with_tensors(tensors)


def test_pruned_weights_stay_zero_and_have_zero_derivatives(model, digits_npz_path, mnist):
    batch = mnist.images[:20], mnist.labels[:20]
    weight = model.tensors["F3.weight"]
    mask = abs(weight) > np.median(abs(weight))
    pruned = model.with_tensors({"F3.weight": weight * mask}, pruned=True)
    np.testing.assert_array_equal(pruned.masks["F3.weight"], mask)
    operator = pruned.curvature_operator(*batch, "hessian")
    for tensors in (
        pruned.gradient(*batch),
        operator.unflatten(operator @ np.ones(operator.shape[0])),
        pruned.with_tensors(model.tensors).tensors,
        mnistlm.train(model.spec, data=digits_npz_path, start_from=pruned, epochs=1).tensors,
    ):
        assert tensors["F3.weight"][mask].any()
        assert not tensors["F3.weight"][~mask].any()
    unmasked = pruned.with_tensors({}, pruned=False)
    assert unmasked.gradient(*batch)["F3.weight"][~mask].any()


def test_lottery_ticket_has_initial_weights_under_the_pruning_mask(
    trained_run_directory, small_spec_path, digits_npz_path
):
    snapshots = {}
    mnistlm.train(
        small_spec_path,
        data=digits_npz_path,
        epochs=1,
        on_epoch=lambda model, epoch: snapshots.update({epoch: model}),
    )
    initial = snapshots[0]
    pruned = mnistlm.prune(
        trained_run_directory, 0.8, criterion="magnitude", rounds=1, epochs=0, shrink=False
    )
    ticket = pruned.with_tensors(initial.tensors)
    for name, mask in pruned.masks.items():
        np.testing.assert_array_equal(ticket.tensors[name], initial.tensors[name] * mask)
    assert ticket.model.nonzero_parameter_count < 0.21 * initial.model.nonzero_parameter_count


def test_quantized_model_is_differentiated_as_float_model(model, mnist, caplog, tmp_path):
    images = mnist.images[:20]
    labels = mnist.labels[:20]
    quantized = mnistlm.quantize(model)
    dequantized = model.with_tensors(quantized.tensors)
    gradient = quantized.gradient(images, labels)
    assert are_weights_identical(gradient, dequantized.gradient(images, labels))
    np.testing.assert_array_equal(
        quantized.with_tensors({}).predict(images).scores, dequantized.predict(images).scores
    )
    assert "as a float net" in caplog.text
    assert mnistlm.export(quantized, tmp_path / "net.c")["function"] == "net_classify"


def test_quantize_reports_the_errors_that_evaluate_counts(model):
    quantized = model.quantize(2)
    comparison = quantized.quantization
    assert comparison.split == "test"
    assert comparison.patterns == 500
    assert comparison.errors_before == model.evaluate().errors
    assert comparison.errors_after == quantized.evaluate().errors
    assert comparison.errors_after != comparison.errors_before


@pytest.mark.parametrize(
    ("split_sizes", "expected_split"),
    [
        ({"": 300}, None),
        ({"_train": 300, "_test": 70}, "test"),
        ({"_train": 300, "_val": 50, "_test": 70}, "validation"),
    ],
    ids=["automatic holdout", "test split", "validation split"],
)
def test_prune_scores_on_samples_that_were_not_trained_on(
    small_spec_path, mnist, tmp_path, split_sizes, expected_split
):
    arrays = {}
    for index, (suffix, size) in enumerate(split_sizes.items()):
        rows = slice(1000 * index, 1000 * index + size)
        arrays |= {f"x{suffix}": mnist.images[rows], f"y{suffix}": mnist.labels[rows]}
    np.savez(tmp_path / "data.npz", **arrays)
    model = mnistlm.train(small_spec_path, data=tmp_path / "data.npz", epochs=2)
    rounds = []
    model.prune(0.2, criterion="magnitude", rounds=1, epochs=0, on_round=rounds.append)
    expected = model.evaluate(split=expected_split)
    assert rounds[0].patterns == expected.patterns
    assert rounds[0].errors_before == expected.errors


def test_train_accepts_a_dict_spec_with_numpy_values(model, small_spec_path, digits_npz_path):
    spec = model.spec
    spec["train"] |= {"epochs": 1, "seed": np.int64(3)}
    from_dict = mnistlm.train(spec, data=digits_npz_path)
    from_file = mnistlm.train(small_spec_path, data=digits_npz_path, epochs=1, seed=3)
    assert are_weights_identical(from_dict.tensors, from_file.tensors)


def test_train_does_not_mutate_a_dict_spec(digits_npz_path):
    spec = {"layers": [{"type": "dense", "units": 12}, {"type": "dense", "units": 10}]}
    settings = {"layers.dense1.units": np.int8(5)}
    trained = mnistlm.train(spec, data=digits_npz_path, epochs=1, settings=settings)
    assert trained.tensors["dense1.bias"].shape == (5,)
    assert spec["layers"][0]["units"] == 12


@pytest.mark.parametrize(
    ("spec", "message"), [({}, "'layers' is missing"), ({"layer": []}, "Did you mean 'layers'")]
)
def test_train_rejects_a_dict_spec_without_layers(spec, message):
    with pytest.raises(InputError, match=message):
        mnistlm.train(spec)


def test_ctc_model_accepts_new_tensors(mnist):
    reader = mnistlm.load("reader")
    line = np.pad(255 - np.hstack(mnist.images[:3]), 20, constant_values=255)
    expected_text = mnistlm.read("reader", line)[0].text
    assert expected_text != ""
    assert mnistlm.read(reader.with_tensors(reader.tensors), line)[0].text == expected_text


def test_ctc_model_rejects_classifier_operations(mnist):
    reader = mnistlm.load("reader")
    images = mnist.images[:3]
    labels = mnist.labels[:3]
    for operation in (
        reader.to_torch,
        reader.quantize,
        lambda: reader.prune(0.5),
        lambda: reader.predict(images),
        lambda: reader.activations(images),
        lambda: reader.gradient(images, labels),
        lambda: reader.curvature_operator(images),
        lambda: reader.hessian(images),
        lambda: mnistlm.audit((images, labels), "reader"),
        lambda: mnistlm.import_model(reader.tensors, reader.spec),
    ):
        with pytest.raises(InputError, match="single characters"):
            operation()


def test_every_public_name_has_a_docstring():
    for name in mnistlm.__all__:
        assert getattr(mnistlm, name).__doc__, name


def test_results_have_short_reprs(model, digits_npz_path, mnist):
    images = mnist.images[:300]
    analysis = model.hessian(images[:8], eigenvalues=1, density=True)
    for result in (
        model,
        model.model,
        model.predict(images),
        model.inputs(images),
        model.evaluate(digits_npz_path),
        model.curvature_operator(images),
        analysis,
        analysis.spectrum,
        analysis.spectrum.density,
        mnistlm.inspect(digits_npz_path),
        mnistlm.describe("lenet5"),
        mnist,
    ):
        assert len(repr(result)) < MAX_REPR_LENGTH, repr(result)

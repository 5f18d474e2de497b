"""Twelve small networks without training settings, on which optimizers.py compares optimizers."""

from bench.nets import MAX_POOL, OUTPUT_LAYER, make_conv, make_dense


def make_lenet_spec(activation: str, loss: str = "cross-entropy", input_scale: float = 1.0) -> dict:
    """Return a LeNet. Under squared error its outputs have `activation`, unless that is ReLU."""
    has_output_activation = loss == "squared-error" and activation != "relu"
    features = [make_conv(6, 5), MAX_POOL, make_conv(16, 5), MAX_POOL]
    output_layer = make_dense(10) if has_output_activation else OUTPUT_LAYER
    return {
        "input": {"range": [0, input_scale]},
        "activation": activation,
        "loss": loss,
        "layers": [*features, make_dense(120), make_dense(84), output_layer],
    }


def make_residual_block(name: str, input_name: str, channels: int) -> list[dict]:
    branch_name = f"{name}-branch"
    return [
        make_conv(channels, 3, padding=1),
        make_conv(channels, 3, padding=1, activation="linear", name=branch_name),
        {"type": "add", "inputs": [input_name, branch_name], "activation": "relu", "name": name},
    ]


STEM = [make_conv(8, 5, stride=2), make_conv(16, 3, stride=2, padding=1, name="stem")]
DEEP_BODY = [make_conv(12, 3, padding=1)] * 6 + [make_dense(48)] * 2
NARROW_BODY = [make_conv(3, 5), MAX_POOL, make_conv(6, 3), MAX_POOL, make_dense(16)]
RESIDUAL_BODY = make_residual_block("A", "stem", 16) + make_residual_block("B", "A", 16)
SPECS = {
    **{
        f"{activation}, {loss}": make_lenet_spec(activation, loss)
        for activation in ("logistic", "tanh", "relu")
        for loss in ("cross-entropy", "squared-error")
    },
    "deep": {"layers": [*STEM, *DEEP_BODY, OUTPUT_LAYER]},
    "narrow": {"activation": "tanh", "layers": [*NARROW_BODY, OUTPUT_LAYER]},
    "residual": {"layers": [*STEM, *RESIDUAL_BODY, MAX_POOL, OUTPUT_LAYER]},
    "perceptron": {"layers": [make_dense(200), make_dense(100), OUTPUT_LAYER]},
    "input × 0.1": make_lenet_spec("relu", input_scale=0.1),
    "input × 10": make_lenet_spec("relu", input_scale=10),
}

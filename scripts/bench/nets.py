"""The benchmark's networks, and the layer specs from which the scripts build networks."""

import numpy as np

from mnistlm.spec import Net, load_net

MAX_POOL = {"type": "max-pool", "kernel": 2}
AVERAGE_POOL = {"type": "average-pool", "kernel": 2}
OUTPUT_LAYER = {"type": "dense", "units": 10, "activation": "linear"}
PRESET_NAMES = ("default", "best", "resnet")
RANDOM_CHANNEL_RANGES = [(3, 20), (9, 42), (15, 50)]  # of the first, second and third convolution
# (output channels, stride) of each depthwise separable block
MOBILENET_BLOCKS = [
    (16, 1),
    (32, 2),
    (32, 1),
    (64, 2),
    (64, 1),
    (128, 2),
    *[(128, 1)] * 5,
    (256, 2),
    (256, 1),
]


def make_conv(channels: int, kernel: int | list[int], **options: object) -> dict:
    """Return the spec of a convolution. `options` are further spec keys, such as `stride`."""
    return {"type": "conv", "maps": channels, "kernel": kernel, **options}


def make_dense(units: int) -> dict:
    """Return the spec of a dense layer with the network's activation."""
    return {"type": "dense", "units": units}


def build_net(input_size: int, activation: str, hidden_layers: list[dict]) -> Net:
    """Return a network of `hidden_layers` followed by ten linear outputs."""
    layers = [*hidden_layers, OUTPUT_LAYER]
    return load_net({"input": {"size": input_size}, "activation": activation, "layers": layers})


def _make_pooled_stages(kernel: int, *channel_counts: int) -> list[dict]:
    """Return a convolution and a max pooling layer for each channel count."""
    return [layer for count in channel_counts for layer in (make_conv(count, kernel), MAX_POOL)]


def _make_vgg_stage(channels: int) -> list[dict]:
    return [make_conv(channels, 3, padding=1), make_conv(channels, 3, padding=1), MAX_POOL]


ARCHITECTURES = {  # input size, activation, hidden layers
    "strided": (
        29,
        "tanh",
        [make_conv(6, 5, stride=2), make_conv(50, 5, stride=2), make_dense(100)],
    ),
    "lenet": (32, "tanh", [*_make_pooled_stages(5, 6, 16), make_dense(120), make_dense(84)]),
    "wide": (28, "relu", [*_make_pooled_stages(5, 32, 64), make_dense(256)]),
    "mlp": (28, "relu", [make_dense(800)]),
    "keras": (28, "relu", _make_pooled_stages(3, 32, 64)),
    "example": (28, "relu", [make_conv(32, 3), make_conv(64, 3), MAX_POOL, make_dense(128)]),
    "vgg": (28, "relu", [*_make_vgg_stage(32), *_make_vgg_stage(64), make_dense(128)]),
}


def _make_separable_block(input_channels: int, channels: int, stride: int = 1) -> list[dict]:
    """Return a 3×3 depthwise convolution and a 1×1 convolution."""
    depthwise = make_conv(input_channels, 3, stride=stride, padding="same", groups=input_channels)
    return [depthwise, make_conv(channels, 1)]


def _build_mlperf_net(input_keys: dict, convolutions: list[dict], class_count: int) -> Net:
    """Return batch-normalized `convolutions`, a global average and a dense output layer."""
    layers = [*convolutions, {"type": "global-average-pool"}, OUTPUT_LAYER | {"units": class_count}]
    return load_net({"input": input_keys, "layers": layers, "train": {"batch_norm": True}})


def build_ds_cnn() -> Net:
    """MLPerf Tiny's keyword spotting network, without its dropout."""
    layers = [make_conv(64, [10, 4], stride=2, padding="same"), *_make_separable_block(64, 64) * 4]
    return _build_mlperf_net({"size": [49, 10]}, layers, class_count=12)


def build_mobilenet() -> Net:
    """MLPerf Tiny's visual wake words network: MobileNet version 1 at width 0.25."""
    layers = [make_conv(8, 3, stride=2, padding="same")]
    for channels, stride in MOBILENET_BLOCKS:
        layers += _make_separable_block(layers[-1]["maps"], channels, stride)
    return _build_mlperf_net({"size": 96, "channels": 3}, layers, class_count=2)


MLPERF_TINY_BUILDERS = {"ds-cnn": build_ds_cnn, "mobilenet": build_mobilenet}


def get_named_net(name: str) -> Net:
    """Return the network that has `name` in the tables of docs/performance.md."""
    if name in PRESET_NAMES:
        return load_net(name, {"train.optimizer": "diagonal-lm"})  # as for every other net
    if name in MLPERF_TINY_BUILDERS:
        return MLPERF_TINY_BUILDERS[name]()
    return build_net(*ARCHITECTURES[name])


def sample_small_net(seed: int) -> tuple[Net, int]:
    """Return a random small conv net and a batch size, in shapes that nothing was tuned for."""
    rng = np.random.default_rng(seed)
    input_size = int(rng.integers(28, 34))
    side = input_size
    layers = []
    for min_channels, max_channels in RANDOM_CHANNEL_RANGES[: rng.integers(2, 4)]:
        kernel = min(int(rng.integers(3, 8)), side)
        padding = int(rng.choice([0, kernel // 2]))
        stride = int(rng.choice([1, 1, 2]))
        odd_channels = int(rng.integers(min_channels, max_channels)) | 1
        layers.append(make_conv(odd_channels, kernel, padding=padding, stride=stride))
        side = (side + 2 * padding - kernel) // stride + 1
        if stride == 1 and side >= 6:
            layers.append([MAX_POOL, AVERAGE_POOL][rng.integers(2)])
            side //= 2
    layers.append(make_dense(int(rng.integers(40, 200))))
    batch_size = int(rng.choice([24, 32, 50, 64, 100, 128]))
    activation = str(rng.choice(["relu", "tanh"]))
    return build_net(input_size, activation, layers), batch_size


def sample_wide_net(seed: int) -> tuple[Net, int]:
    """Like `sample_small_net`, with 24 to 96 channels and mostly 3×3 kernels."""
    rng = np.random.default_rng([seed, 1])
    input_size = int(rng.integers(28, 41))
    side = input_size
    conv_count = rng.integers(2, 6)
    layers = []
    for channels in np.sort(rng.integers(24, 97, conv_count)).tolist():
        kernel = int(rng.choice([3, 3, 3, 5]))
        stride = int(rng.choice([1, 1, 1, 1, 2]))
        padding = kernel // 2 if side < 8 or rng.random() < 0.6 else 0
        layers.append(make_conv(channels, kernel, padding=padding, stride=stride))
        side = (side + 2 * padding - kernel) // stride + 1
        if stride == 1 and side >= 8 and rng.random() < 0.6:
            layers.append(MAX_POOL)
            side //= 2
    if side > 10:
        layers.append(MAX_POOL)
    layers.append(make_dense(int(rng.integers(64, 257))))
    batch_size = int(rng.choice([32, 128]))
    return build_net(input_size, "relu", layers), batch_size

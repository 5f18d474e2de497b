"""A float64 net made of plain connection lists, run one sample at a time. It uses no engine code.

Every layer is a list of links (unit, source unit, weight index), derived here from the spec's own
keys. Sources are numbered through the layer's inputs in order, and are followed by two constants:
the padding value, and 1 for the bias.
"""

import functools
import itertools

import numpy as np
from scipy import ndimage
from scipy.special import expit
from scipy.stats import norm

BIAS = -1
PADDING = -2
END_OF_LIST = -1
# By name: (function, derivative).
ACTIVATIONS = {
    "linear": (lambda x: x, np.ones_like),
    "relu": (lambda x: np.maximum(x, 0), lambda x: 1.0 * (x > 0)),
    "leaky-relu": (lambda x: np.maximum(x, 0.01 * x), lambda x: np.where(x > 0, 1, 0.01)),
    "gelu": (lambda x: x * norm.cdf(x), lambda x: norm.cdf(x) + x * norm.pdf(x)),
    "relu6": (lambda x: np.clip(x, 0, 6), lambda x: 1.0 * ((x > 0) & (x < 6))),
    "silu": (lambda x: x * expit(x), lambda x: expit(x) + x * expit(x) * expit(-x)),
    "tanh": (np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    "scaled-tanh": (
        lambda x: 1.7159 * np.tanh(2 * x / 3),
        lambda x: 1.7159 * 2 / 3 * (1 - np.tanh(2 * x / 3) ** 2),
    ),
    "logistic": (lambda x: 1 / (1 + np.exp(-x)), lambda x: 0.25 / np.cosh(x / 2) ** 2),
}


def to_pair(value):
    return (value, value) if isinstance(value, int) else value


def list_tap_positions(length, kernel, stride, dilation, padding):
    """Return input positions [window, tap] along one axis. `padding` is (before, after)."""
    span = (kernel - 1) * dilation + 1
    starts = range(-padding[0], length + padding[1] - span + 1, stride)
    return [range(start, start + span, dilation) for start in starts]


def list_windows(shape, kernel, stride, padding=0, dilation=1):
    """Return the output (height, width), and each output position's taps.

    A tap is (kernel row, kernel column, input row, input column), or has None for the last two if
    it is in the padding.
    """
    axes = []
    geometry = zip(
        shape[1:], to_pair(kernel), to_pair(stride or kernel), to_pair(dilation), strict=True
    )
    for axis, (length, size, step, spacing) in enumerate(geometry):
        if padding == "same":  # TensorFlow's definition
            window_count = -(-length // step)
            total = max((window_count - 1) * step + (size - 1) * spacing + 1 - length, 0)
            before_and_after = total // 2, total - total // 2
        else:
            before_and_after = np.resize(padding or 0, 4)[axis::2]
        axes.append(list_tap_positions(length, size, step, spacing, before_and_after))
    windows = []
    for rows, columns in itertools.product(*axes):
        taps = []
        for (row, y), (column, x) in itertools.product(enumerate(rows), enumerate(columns)):
            is_inside = 0 <= y < shape[1] and 0 <= x < shape[2]
            taps.append((row, column, y, x) if is_inside else (row, column, None, None))
        windows.append(taps)
    return tuple(map(len, axes)), windows


def deslant(image):
    if not image.any():
        return image
    y, x = np.indices(image.shape)
    covariance = np.cov(y.ravel(), x.ravel(), aweights=image.ravel(), bias=True)
    slant = np.clip(covariance[0, 1] / (covariance[0, 0] + 1), -1, 1)
    source_x = x + slant * (y - np.average(y, weights=image))
    return ndimage.map_coordinates(image, (y, source_x), order=1, mode="grid-constant")


def compute_dropout_mask(rng_key, layer_number, unit_count, rate):
    """The documented generator: two rounds of MurmurHash3's finalizer, on the unit and the key."""

    def mix_bits(x):
        x = (x ^ (x >> 16)) * 0x85EBCA6B & 0xFFFFFFFF
        x = (x ^ (x >> 13)) * 0xC2B2AE35 & 0xFFFFFFFF
        return x ^ (x >> 16)

    key_high, key_low = divmod(int(rng_key) % (1 << 64), 1 << 32)
    unit_ids = layer_number * (1 << 22) + np.arange(unit_count, dtype=np.uint64)
    bits = mix_bits((mix_bits(unit_ids ^ key_low) + key_high) & 0xFFFFFFFF)
    uniform = (bits >> 8) / (1 << 24)
    return (uniform >= np.float32(rate)) / (1 - rate)


def decode_ctc_path(path, ignored_classes, blank):
    """Treat the ignored classes as blanks, merge repeats, and remove the blanks."""
    path = [blank if index in ignored_classes else index for index in path]
    return tuple(index for index, _ in itertools.groupby(path) if index != blank)


def split_ctc_label(label):
    """Return (target, ignored classes) as tuples, for a row of a CTC label array."""
    entries = list(label)
    end = entries.index(END_OF_LIST)
    return tuple(entries[:end]), tuple(index for index in entries[end:] if index != END_OF_LIST)


@functools.cache
def find_ctc_paths(target, ignored_classes, frame_count, class_count):
    """Return every path [path, frame] that decodes to `target`, by exhaustive search."""
    paths = itertools.product(range(class_count), repeat=frame_count)
    blank = class_count - 1
    return np.array([p for p in paths if decode_ctc_path(p, ignored_classes, blank) == target])


class Step:
    """A sparse linear map followed by an activation.

    Each link's factor is a weight, or `fixed_factor` if that is given. With `is_max`, only each
    unit's largest input counts.
    """

    def __init__(
        self, links, shape, fixed_factor=None, is_max=False, dropout_rate=0, padding_value=0
    ):
        self.unit, self.source, self.weight_index = np.array(links).T
        self.shape = shape
        self.unit_count = int(np.prod(shape))
        self.fixed_factor = fixed_factor
        self.is_max = is_max
        self.dropout_rate = dropout_rate
        self.constants = [padding_value, 1.0]  # the sources PADDING and BIAS
        # The network sets these.
        self.activation = "linear"
        self.input_indices = []
        self.layer_number = 0
        self.layer_name = ""

    def get_factors(self, weights, x, rng_key=None):
        """Return each link's factor. Dropout applies only if there is an `rng_key`."""
        if self.is_max:
            order = np.lexsort((-x[self.source], self.unit))
            factors = np.zeros(len(order))
            factors[order[np.searchsorted(self.unit, np.arange(self.unit_count))]] = 1
            return factors
        if self.dropout_rate and rng_key is not None:
            return compute_dropout_mask(
                rng_key, self.layer_number, self.unit_count, self.dropout_rate
            )
        if self.fixed_factor is None:
            return weights[self.weight_index]
        return np.full(len(self.unit), self.fixed_factor)

    def compute_sums(self, factors, x):
        return np.bincount(self.unit, factors * x[self.source], self.unit_count)

    def apply_activation(self, sums):
        function, _ = ACTIVATIONS[self.activation]
        return function(sums)

    def compute_slopes(self, sums):
        _, derivative = ACTIVATIONS[self.activation]
        return derivative(sums)


class ProductStep(Step):
    """The product of two sources for each unit. As a link's factor, each takes the other."""

    def get_factors(self, weights, x, rng_key=None):
        return x[self.source].reshape(-1, 2)[:, ::-1].ravel()

    def compute_sums(self, factors, x):
        return x[self.source].reshape(-1, 2).prod(axis=1)


# Each function below returns a layer's steps. `sources` numbers the units of its input, as
# [channel, row, column], or is a list of those for a layer with `inputs`. `weight` and `bias` hold
# indices in the flat weights.


def lower_add(node, sources, weight, bias):
    links = [(unit, source, 0) for addend in sources for unit, source in enumerate(addend.flat)]
    return [Step(links, sources[0].shape, fixed_factor=1.0)]


def lower_concat(node, sources, weight, bias):
    joined = np.concatenate(sources)
    links = [(unit, source, 0) for unit, source in enumerate(joined.flat)]
    return [Step(links, joined.shape, fixed_factor=1.0)]


def lower_multiply(node, sources, weight, bias):
    pairs = np.broadcast(*sources)
    links = [(unit, source, 0) for unit, pair in enumerate(pairs) for source in pair]
    return [ProductStep(links, pairs.shape, fixed_factor=1.0)]


def lower_dropout(node, sources, weight, bias):
    links = [(unit, unit, 0) for unit in range(sources.size)]
    return [Step(links, sources.shape, fixed_factor=1.0, dropout_rate=node.layer.rate)]


def lower_dense(node, sources, weight, bias):
    unit_count = node.layer.units
    pairs = np.ndindex(unit_count, sources.size)
    links = [(unit, source, weight[unit, source]) for unit, source in pairs]
    if node.layer.bias is not False:
        links += [(unit, BIAS, bias[unit]) for unit in range(unit_count)]
    return [Step(links, (unit_count, 1, 1))]


def lower_connections(node, sources, weight, bias):
    shape = node.layer.shape or (node.wiring.links[:, 0].max() + 1, 1, 1)
    links = [(unit, source, weight[index]) for unit, source, index in node.wiring.links]
    return [Step(links, shape)]


def lower_conv(node, sources, weight, bias):
    layer = node.layer
    size, windows = list_windows(
        sources.shape, layer.kernel, layer.stride, layer.padding, layer.dilation or 1
    )
    group_count = layer.groups or 1
    links = []
    for unit, (out_channel, taps) in enumerate(itertools.product(range(layer.maps), windows)):
        group_sources = np.split(sources, group_count)[out_channel * group_count // layer.maps]
        for in_channel in np.flatnonzero(node.connection_table[out_channel]):
            for row, column, y, x in taps:
                source = PADDING if y is None else group_sources[in_channel, y, x]
                links.append((unit, source, weight[out_channel, in_channel, row, column]))
        if layer.bias is not False:
            links.append((unit, BIAS, bias.flat[unit if layer.bias == "untied" else out_channel]))
    return [Step(links, (layer.maps, *size), padding_value=layer.padding_value or 0)]


def lower_pool(node, sources, weight, bias):
    layer = node.layer
    padding = getattr(layer, "padding", None)
    if layer.layer_type == "global-average-pool":
        size, windows = list_windows(sources.shape, sources.shape[1:], 1)
    else:
        size, windows = list_windows(sources.shape, layer.kernel, layer.stride, padding)
    counts_padding = getattr(layer, "count_include_pad", None)
    if counts_padding is None:
        counts_padding = padding != "same"
    links = []
    factors = []
    for unit, (channel, taps) in enumerate(itertools.product(range(len(sources)), windows)):
        inside = [sources[channel, y, x] for _, _, y, x in taps if y is not None]
        links += [(unit, source, 0) for source in inside]
        divisor = len(taps) if counts_padding else len(inside)
        factors += [1 / divisor if "average" in layer.layer_type else 1.0] * len(inside)
    is_max = layer.layer_type == "max-pool"
    return [Step(links, (len(sources), *size), np.array(factors), is_max)]


def lower_subsample(node, sources, weight, bias):
    (pool,) = lower_pool(node, sources, weight, bias)
    channels = np.repeat(np.arange(len(sources)), pool.unit_count // len(sources))
    links = [(unit, unit, weight[channel]) for unit, channel in enumerate(channels)]
    links += [(unit, BIAS, bias[channel]) for unit, channel in enumerate(channels)]
    return [pool, Step(links, pool.shape)]


LAYERS = {
    "add": lower_add,
    "average-pool": lower_pool,
    "concat": lower_concat,
    "connections": lower_connections,
    "conv": lower_conv,
    "dense": lower_dense,
    "dropout": lower_dropout,
    "global-average-pool": lower_pool,
    "max-pool": lower_pool,
    "multiply": lower_multiply,
    "rbf": lambda *_: [],  # it is part of the loss
    "subsample": lower_subsample,
}


class ReferenceNetwork:
    """Value 0 is the input, and value n is the output of step n − 1.

    `weights` is flat, and so is every gradient. The "features" are the last value: the outputs,
    the logits of a logistic output layer, or the inputs of an RBF layer.
    """

    def __init__(self, net, tensors):
        self.spec = net.spec
        self.codes = net.nodes[-1].codes
        self.targets = net.targets
        self.weights = np.concatenate([t.ravel() for t in tensors.values()]).astype(np.float64)
        self.weight_indices = {}  # by tensor name, in that tensor's shape
        start = 0
        for name, tensor in tensors.items():
            self.weight_indices[name] = start + np.arange(tensor.size).reshape(tensor.shape)
            start += tensor.size
        self.steps = []
        self.value_indices = {"input": 0}  # of each layer's output
        self.value_shapes = [(net.spec.input.channels, *to_pair(net.spec.input.size))]
        for layer_number, node in enumerate(net.nodes, 1):
            self._add_layer(node, layer_number)
        if self.spec.loss == "binary-cross-entropy":  # computed from the logits
            self.steps[-1].activation = "linear"

    def _add_layer(self, node, layer_number):
        layer = node.layer
        input_names = getattr(layer, "inputs", [layer.input] if layer.input else [])
        input_indices = [self.value_indices[name] for name in input_names] or [len(self.steps)]
        sources = []
        for index in input_indices:
            shape = self.value_shapes[index]
            start = sum(earlier.size for earlier in sources)
            sources.append(start + np.arange(np.prod(shape)).reshape(shape))
        if not hasattr(layer, "inputs"):
            (sources,) = sources
        weight = self.weight_indices.get(f"{layer.name}.weight")
        bias = self.weight_indices.get(f"{layer.name}.bias")
        for step in LAYERS[layer.layer_type](node, sources, weight, bias):
            step.input_indices = input_indices
            step.layer_number = layer_number
            step.layer_name = layer.name
            self.steps.append(step)
            self.value_shapes.append(step.shape)
            input_indices = [len(self.steps)]
        if getattr(layer, "activation", None):
            self.steps[-1].activation = layer.activation
        self.value_indices[layer.name] = len(self.steps)

    def unflatten(self, flat):
        """Return named tensors for an array that is laid out like `weights`."""
        return {name: flat[indices] for name, indices in self.weight_indices.items()}

    def prepare_input(self, image):
        """Return the flat input for a uint8 image: centered, deslanted if need be, and scaled."""
        missing = np.subtract(to_pair(self.spec.input.size), image.shape[:2])
        padding = [(count - count // 2, count // 2) for count in missing]
        channels = [np.pad(x / 255, padding) for x in np.moveaxis(np.atleast_3d(image), 2, 0)]
        if self.spec.input.deslant:
            channels = [deslant(channel) for channel in channels]
        low, high = self.spec.input.range
        return low + (high - low) * np.ravel(channels)

    def forward(self, image, weights=None, rng_key=None):
        """Return the features, and each step's (inputs, link factors, activation slopes)."""
        weights = self.weights if weights is None else weights
        values = [self.prepare_input(image)]
        trace = []
        for step in self.steps:
            x = np.concatenate([*(values[index] for index in step.input_indices), step.constants])
            factors = step.get_factors(weights, x, rng_key)
            sums = step.compute_sums(factors, x)
            trace.append((x, factors, step.compute_slopes(sums)))
            values.append(step.apply_activation(sums))
        return values[-1], trace

    def backward(self, trace, feature_gradient, power=1):
        """Backpropagate to the weights. With `power=2`, this is LeCun's diagonal recursion."""
        weight_gradient = np.zeros_like(self.weights)
        value_gradients = [0] * len(self.steps) + [feature_gradient]
        for step, (x, factors, slopes) in zip(self.steps[::-1], trace[::-1], strict=True):
            by_link = (value_gradients.pop() * slopes**power)[step.unit]
            if step.fixed_factor is None:
                terms = by_link * x[step.source] ** power
                weight_gradient += np.bincount(step.weight_index, terms, len(self.weights))
            dx = np.bincount(step.source % len(x), by_link * factors**power, len(x))
            sizes = [np.prod(self.value_shapes[index]) for index in step.input_indices]
            parts = np.split(dx, np.cumsum(sizes))[:-1]
            for index, part in zip(step.input_indices, parts, strict=True):
                value_gradients[index] = value_gradients[index] + part
        return weight_gradient

    def compute_batch_norm_losses(self, images, labels, rng_keys, weights):
        """Return the losses of one block, normalizing each layer that has a `shift` tensor."""
        values = [np.array([self.prepare_input(image) for image in images])]
        for value_index, step in enumerate(self.steps, 1):
            constants = np.tile(step.constants, (len(images), 1))
            inputs = np.hstack([*(values[index] for index in step.input_indices), constants])
            pairs = zip(inputs, rng_keys, strict=True)
            sums = np.array(
                [step.compute_sums(step.get_factors(weights, x, key), x) for x, key in pairs]
            )
            if f"{step.layer_name}.shift" in self.weight_indices:
                sums = self._apply_batch_norm(value_index, sums, weights)
            values.append(step.apply_activation(sums))
        return np.array(list(map(self.compute_loss, values[-1], labels)))

    def _apply_batch_norm(self, value_index, sums, weights):
        name = self.steps[value_index - 1].layer_name
        tensors = self.unflatten(weights)
        shift = tensors[f"{name}.shift"]
        by_channel = (len(sums), len(shift), -1)
        population = self._apply_following_max_pools(value_index, sums).reshape(by_channel)
        scale = tensors.get(f"{name}.gain", 1) / np.sqrt(population.var((0, 2)) + 1e-5)
        centered = sums.reshape(by_channel) - population.mean((0, 2))[:, None]
        return (centered * scale[:, None] + shift[:, None]).reshape(sums.shape)

    def _apply_following_max_pools(self, value_index, batch):
        """A layer whose only consumer is a max pool takes its statistics from the pooled values."""
        consumers = [
            (index, step)
            for index, step in enumerate(self.steps, 1)
            if value_index in step.input_indices
        ]
        is_monotonic = self.steps[value_index - 1].activation not in ("gelu", "silu")
        has_gain = f"{self.steps[value_index - 1].layer_name}.gain" in self.weight_indices
        if not is_monotonic or has_gain or len(consumers) != 1:
            return batch
        consumer_index, consumer = consumers[0]
        if not consumer.is_max:
            return batch
        pooled = [consumer.compute_sums(consumer.get_factors(None, x), x) for x in batch]
        return self._apply_following_max_pools(consumer_index, np.array(pooled))

    def compute_loss(self, features, label):
        """It is analytic in `features`, so that complex steps can differentiate it."""
        loss_type = self.spec.loss
        if loss_type == "ctc":
            return self._compute_ctc_loss(features, label)
        if self.codes is not None:
            distances = self._compute_distances(features)
            if loss_type == "distance":
                return distances[label]
            return distances[label] + np.log(np.exp(-self.spec.rubbish) + np.exp(-distances).sum())
        is_label = np.arange(len(features)) == label
        if loss_type == "squared-error":
            targets = np.where(is_label, self.targets[1], self.targets[0])
            return ((features - targets) ** 2).sum() / 2
        if loss_type == "cross-entropy":
            return np.log(np.exp(features).sum()) - features[label]
        return np.log(1 + np.exp(np.where(is_label, -features, features))).sum()

    def _compute_distances(self, features):
        return ((features - self.codes) ** 2).sum(axis=1)

    def compute_frame_scores(self, features):
        """Return a CTC net's probabilities [frame, class]."""
        class_count = self.value_shapes[-1][0]
        exponentials = np.exp(features.reshape(class_count, -1).T)
        return exponentials / exponentials.sum(axis=1, keepdims=True)

    def _compute_ctc_loss(self, features, label):
        """A scalar label means the empty text, whose single path gives the engine's curvature."""
        target, ignored_classes = split_ctc_label(label) if np.ndim(label) else ((), ())
        scores = self.compute_frame_scores(features)
        paths = find_ctc_paths(target, ignored_classes, *scores.shape)
        return -np.log(scores[np.arange(len(scores)), paths].prod(axis=1).sum())

    def compute_scores(self, image):
        features, _ = self.forward(image)
        if self.spec.loss == "ctc":
            return self.compute_frame_scores(features).ravel()
        if self.spec.loss == "squared-error":
            return features
        if self.spec.loss == "binary-cross-entropy":
            return 1 / (1 + np.exp(-features))
        logits = features if self.codes is None else -self._compute_distances(features)
        exponentials = np.exp(logits - logits.max())
        return exponentials / exponentials.sum()

    def compute_sample_loss(self, image, label, rng_key=None, weights=None):
        features, _ = self.forward(image, weights, rng_key)
        return self.compute_loss(features, label)

    def compute_loss_gradient(self, features, label):
        """With respect to the features, by complex steps."""
        steps = 1e-20j * np.eye(len(features))
        return np.array([self.compute_loss(features + step, label).imag * 1e20 for step in steps])

    def compute_loss_hessian(self, features):
        """With respect to the features, by central differences. It is independent of the label."""
        gradient = functools.partial(self.compute_loss_gradient, label=0)
        steps = 1e-5 * np.eye(len(features))
        differences = [gradient(features + step) - gradient(features - step) for step in steps]
        return np.array(differences) / 2e-5

    def compute_gradient(self, image, label, rng_key=None, weights=None):
        features, trace = self.forward(image, weights, rng_key)
        return self.backward(trace, self.compute_loss_gradient(features, label))

    def hessian_vector_product(self, direction, image, label):
        """By central differences of the gradient."""
        above = self.compute_gradient(image, label, weights=self.weights + 1e-8 * direction)
        below = self.compute_gradient(image, label, weights=self.weights - 1e-8 * direction)
        return (above - below) / 2e-8

    def estimate_hessian_diagonal(self, image, rng_key=None):
        """LeCun's approximation."""
        features, trace = self.forward(image, rng_key=rng_key)
        return self.backward(trace, np.diag(self.compute_loss_hessian(features)), power=2)

    def compute_ggn_factors(self, image):
        """Return the Jacobian [feature, weight], and the loss's Hessian [feature, feature]."""
        features, trace = self.forward(image)
        jacobian = np.array([self.backward(trace, row) for row in np.eye(len(features))])
        return jacobian, self.compute_loss_hessian(features)

    def compute_ggn_diagonal(self, image):
        jacobian, hessian = self.compute_ggn_factors(image)
        return (jacobian * (hessian @ jacobian)).sum(axis=0)

    def ggn_vector_product(self, direction, image):
        jacobian, hessian = self.compute_ggn_factors(image)
        return jacobian.T @ (hessian @ (jacobian @ direction))

    def compute_ggn(self, images):
        """Return the generalized Gauss-Newton matrix [weight, weight], averaged over `images`."""
        factors = map(self.compute_ggn_factors, images)
        return sum(jacobian.T @ hessian @ jacobian for jacobian, hessian in factors) / len(images)

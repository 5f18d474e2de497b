"""Classification losses, their gradients and their Hessians.

These kernels work on one row of float32 per sample; a `*_stride` is the distance between rows.
"""

import math

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT32_BYTES, Address
from mnistlm.engine.kernels.simd import (
    Pointer,
    as_float32,
    fma,
    get_record,
    inline,
    kernel,
    load,
    splat,
    store,
    sum_lanes,
)
from mnistlm.engine.target import VECTOR_BYTES

# Fields of the float32 `settings` of `compute_loss`.
LABEL_SMOOTHING = 0
TARGET_OFF = 1  # the target of a wrong class
TARGET_ON = 2  # the target of the right class
REJECT_DISTANCE = 3  # of the MAP loss's extra class (the spec's `rubbish`)
LOGIT_OFFSETS = 4  # the first of one offset per class


@inline
def softmax(logits: Pointer, out: Pointer, class_count: int) -> float:
    """Write the softmax to `out`, and return log Σ exp(logits)."""
    max_logit = logits[0]
    for index in range(class_count):
        max_logit = max(max_logit, logits[index])
    total = 0.0
    for index in range(class_count):
        out[index] = math.exp(logits[index] - max_logit)
        total += out[index]
    for index in range(class_count):
        out[index] /= total
    return max_logit + math.log(total)


@inline
def softplus(x: float) -> float:
    return max(x, 0.0) + math.log1p(math.exp(-abs(x)))


@inline
def compute_scores(logits: Pointer, scores: Pointer, class_count: int, loss_type: int) -> float:
    """Write the class scores. Return log Σ exp(logits) if they are a softmax, and otherwise 0."""
    is_linear = loss_type == abi.LOSS_SQUARED_ERROR
    if not is_linear and loss_type != abi.LOSS_BINARY_CROSS_ENTROPY:
        return softmax(logits, scores, class_count)
    for index in range(class_count):
        scores[index] = logits[index] if is_linear else 1 / (1 + math.exp(-logits[index]))
    return 0.0


@inline
def compute_loss_and_gradient(
    logits: Pointer,
    scores: Pointer,
    gradient: Pointer,
    log_sum_exp: float,
    label: int,
    class_count: int,
    loss_type: int,
    settings: Pointer,
) -> float:
    """Return one sample's loss, and write its gradient with respect to the logits.

    Label smoothing changes only the gradient, so that losses are comparable between recipes.
    """
    loss = 0.0
    score_weight = 1.0  # of the scores in the gradient
    if loss_type == abi.LOSS_CROSS_ENTROPY:
        loss = log_sum_exp - logits[label]
    elif loss_type == abi.LOSS_DISTANCE:
        loss = -logits[label]
        score_weight = 0.0
    elif loss_type == abi.LOSS_MAP:
        # log(exp(−reject distance) + Σ exp(logits)) − logits[label]
        accept_log_odds = log_sum_exp + settings[REJECT_DISTANCE]
        loss = softplus(accept_log_odds) - settings[REJECT_DISTANCE] - logits[label]
        score_weight = 1 / (1 + math.exp(-accept_log_odds))
    target_off = settings[TARGET_OFF]
    target_range = settings[TARGET_ON] - target_off
    smoothing = settings[LABEL_SMOOTHING]
    for index in range(class_count):
        one_hot = 1.0 if index == label else 0.0
        smoothed = one_hot + smoothing * (1 / class_count - one_hot)
        gradient[index] = score_weight * scores[index] - target_off - target_range * smoothed
        if loss_type == abi.LOSS_SQUARED_ERROR:
            loss += 0.5 * (scores[index] - target_off - target_range * one_hot) ** 2
        elif loss_type == abi.LOSS_BINARY_CROSS_ENTROPY:
            loss += softplus(logits[index]) - one_hot * logits[index]
    return loss


@kernel
def compute_loss(
    logits: Address,
    scores: Address,
    gradients: Address,
    row_stride: int,
    records: Address,
    sample_count: int,
    class_count: int,
    loss_type: int,
    settings: Address,
    coefficients: Address,
) -> None:
    """Write each sample's scores and gradient, and put its loss and prediction in its result row.

    logits:    float32 [sample, class]; the offsets in `settings` are added in place
    scores:    float32 [sample, class]
    gradients: float32 [sample, class], times COEF_GRADIENT_SCALE; 0 for an unlabeled sample
    loss_type: an index in `abi.LOSSES`
    """
    gradient_scale = as_float32(coefficients)[abi.COEF_GRADIENT_SCALE]
    for sample in range(sample_count):
        sample_logits = as_float32(logits + sample * row_stride)
        sample_scores = as_float32(scores + sample * row_stride)
        gradient = as_float32(gradients + sample * row_stride)
        record = get_record(records, sample)
        for index in range(class_count):
            sample_logits[index] += as_float32(settings)[LOGIT_OFFSETS + index]
        log_sum_exp = compute_scores(sample_logits, sample_scores, class_count, loss_type)
        label = record[abi.RECORD_LABEL]
        loss = 0.0
        if label != abi.NO_LABEL:
            loss = compute_loss_and_gradient(
                sample_logits,
                sample_scores,
                gradient,
                log_sum_exp,
                label,
                class_count,
                loss_type,
                as_float32(settings),
            )
        prediction = 0
        for index in range(class_count):
            gradient[index] = 0.0 if label == abi.NO_LABEL else gradient[index] * gradient_scale
            if sample_scores[index] > sample_scores[prediction]:
                prediction = index
        result = as_float32(record[abi.RECORD_RESULT])
        result[abi.RESULT_LOSS] = loss
        result[abi.RESULT_PREDICTION] = prediction


@kernel
def rbf_forward(
    x: Address,
    y: Address,
    codes: Address,
    x_stride: int,
    y_stride: int,
    sample_count: int,
    class_count: int,
) -> None:
    """y = −|x − code|², the logits of a radial basis function layer.

    x:     float32 [sample, feature], padded with zeros to `x_stride` bytes
    y:     float32 [sample, class]
    codes: float32 [class, feature], padded like x
    """
    for sample in range(sample_count):
        features = x + sample * x_stride
        logits = as_float32(y + sample * y_stride)
        for index in range(class_count):
            square_sums = splat(0.0)
            for offset in range(0, x_stride, VECTOR_BYTES):
                difference = load(codes + index * x_stride + offset) - load(features + offset)
                square_sums = fma(difference, difference, square_sums)
            logits[index] = -sum_lanes(square_sums)


@kernel
def rbf_backward(
    x: Address,
    dy: Address,
    codes: Address,
    x_stride: int,
    y_stride: int,
    sample_count: int,
    class_count: int,
    dx: Address,
) -> None:
    """dx = 2 Σ dy · (code − x), summed over the classes. Shapes are as in `rbf_forward`."""
    for sample in range(sample_count):
        features = x + sample * x_stride
        logit_gradient = as_float32(dy + sample * y_stride)
        for offset in range(0, x_stride, VECTOR_BYTES):
            total = splat(0.0)
            for index in range(class_count):
                difference = load(codes + index * x_stride + offset) - load(features + offset)
                total = fma(difference, logit_gradient[index], total)
            store(dx + sample * x_stride + offset, total * 2.0)


@kernel
def apply_loss_hessian(
    out: Address,
    x: Address,
    row_stride: int,
    records: Address,
    sample_count: int,
    feature_count: int,
    rank: int,
) -> None:
    """out = Sᵀ·S·x, where Sᵀ·S is the Hessian of a sample's loss with respect to the features.

    out, x: float32 [sample, feature]
    S:      float32 [rank, feature], in each sample's result row from RESULT_SCORES on
    """
    for sample in range(sample_count):
        product = as_float32(out + sample * row_stride)
        vector = as_float32(x + sample * row_stride)
        for feature in range(feature_count):
            product[feature] = 0.0
        result = get_record(records, sample)[abi.RECORD_RESULT]
        for row in range(rank):
            factor = as_float32(result + (abi.RESULT_SCORES + row * feature_count) * FLOAT32_BYTES)
            projection = 0.0
            for feature in range(feature_count):
                projection += factor[feature] * vector[feature]
            for feature in range(feature_count):
                product[feature] += projection * factor[feature]


@kernel
def softmax_hvp(
    out: Address,
    x: Address,
    row_stride: int,
    records: Address,
    sample_count: int,
    class_count: int,
    frame_count: int,
) -> None:
    """out = (diag(p) − p·pᵀ)·x in each frame: the product with softmax cross-entropy's Hessian.

    out, x: float32 [sample, class, frame]; a classifier has one frame
    p:      float32 [class, frame], in each sample's result row from RESULT_SCORES on
    """
    for sample in range(sample_count):
        product = as_float32(out + sample * row_stride)
        vector = as_float32(x + sample * row_stride)
        result = get_record(records, sample)[abi.RECORD_RESULT]
        probabilities = as_float32(result + abi.RESULT_SCORES * FLOAT32_BYTES)
        for frame in range(frame_count):
            likeliest = frame
            for class_index in range(class_count):
                index = class_index * frame_count + frame
                if probabilities[index] > probabilities[likeliest]:
                    likeliest = index
            # The product is invariant to a shift of x. This one avoids cancellation when p ≈ 1.
            pivot = vector[likeliest]
            mean = 0.0
            for class_index in range(class_count):
                index = class_index * frame_count + frame
                mean += probabilities[index] * (vector[index] - pivot)
            for class_index in range(class_count):
                index = class_index * frame_count + frame
                product[index] = probabilities[index] * (vector[index] - pivot - mean)

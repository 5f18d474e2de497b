"""The connectionist temporal classification loss (Graves et al., 2006), one sample at a time.

A path assigns a class or the blank to each frame. It decodes to a text by merging repeats and then
removing blanks. The loss is −log of the total probability of the paths that decode to the target.
They all pass through the same states: blank, first character, blank, second character, ..., blank.

`class_count` includes the blank, which is the last class. Sums are float64 and are normalized in
every frame, so no logarithms are needed. `target` and `ignored` are the two lists of a label (see
`abi.END_OF_LIST`).
"""

import math

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT64_BYTES, INT32_BYTES, Address
from mnistlm.engine.kernels.simd import (
    Pointer,
    as_float32,
    as_float64,
    as_int32,
    get_record,
    inline,
    kernel,
)


@inline
def softmax_by_frame(
    logits: Pointer, probabilities: Pointer, frame_count: int, class_count: int
) -> None:
    """Convert `logits` [class, frame] to `probabilities` [frame, class]."""
    for frame in range(frame_count):
        row = frame * class_count
        max_logit = logits[frame]
        for index in range(class_count):
            max_logit = max(max_logit, logits[index * frame_count + frame])
        total = 0.0
        for index in range(class_count):
            logit = float(logits[index * frame_count + frame])
            probabilities[row + index] = math.exp(logit - max_logit)
            total += probabilities[row + index]
        for index in range(class_count):
            probabilities[row + index] /= total


@inline
def get_list_length(classes: Pointer) -> int:
    length = 0
    while classes[length] != abi.END_OF_LIST:
        length += 1
    return length


@inline
def count_required_frames(target: Pointer, target_length: int) -> int:
    """Return the length of the shortest path: a repeated character needs a blank in between."""
    frame_count = target_length
    for index in range(1, target_length):
        frame_count += target[index] == target[index - 1]
    return frame_count


@inline
def get_state_class(state: int, target: Pointer, blank: int) -> int:
    return target[state >> 1] if state & 1 else blank


@inline
def can_skip_blank(state: int, target: Pointer) -> bool:
    """Return whether a path can enter `state` directly from the previous character."""
    is_character = state & 1 == 1
    return is_character and state > 1 and target[state >> 1] != target[(state >> 1) - 1]


@inline
def normalize_in_place(values: Pointer, start: int, count: int) -> float:
    """Scale values[start : start + count] to a sum of 1, and return their previous sum."""
    total = 0.0
    for index in range(start, start + count):
        total += values[index]
    for index in range(start, start + count):
        values[index] /= total
    return total


@inline
def ctc_forward(
    probabilities: Pointer,
    alpha: Pointer,
    target: Pointer,
    state_count: int,
    frame_count: int,
    class_count: int,
) -> float:
    """Write the normalized forward variables `alpha` [frame, state], and return the loss."""
    loss = 0.0
    for frame in range(frame_count):
        for state in range(state_count):
            incoming = 1.0 if state < 2 else 0.0  # a path starts in one of the first two states
            if frame:
                previous = (frame - 1) * state_count + state
                incoming = alpha[previous] + (alpha[previous - 1] if state else 0.0)
                incoming += alpha[previous - 2] if can_skip_blank(state, target) else 0.0
            can_finish = state_count - state <= 2 * (frame_count - frame)
            state_class = get_state_class(state, target, class_count - 1)
            emission = probabilities[frame * class_count + state_class]
            alpha[frame * state_count + state] = can_finish * incoming * emission
        loss -= math.log(normalize_in_place(alpha, frame * state_count, state_count))
    return loss


@inline
def ctc_backward(
    probabilities: Pointer,
    alpha: Pointer,
    beta: Pointer,
    target: Pointer,
    state_count: int,
    frame_count: int,
    class_count: int,
) -> None:
    """Replace `alpha` by each state's posterior probability. `beta` [state] is workspace."""
    for state in range(state_count):
        beta[state] = 1.0 if state >= state_count - 2 else 0.0
    for frames_done in range(frame_count):
        frame = frame_count - 1 - frames_done
        for state in range(state_count):
            is_reachable = alpha[frame * state_count + state] > 0
            alpha[frame * state_count + state] *= beta[state]
            state_class = get_state_class(state, target, class_count - 1)
            beta[state] *= is_reachable * probabilities[frame * class_count + state_class]
        normalize_in_place(alpha, frame * state_count, state_count)
        normalize_in_place(beta, 0, state_count)
        for state in range(state_count - 1):
            can_skip = state + 2 < state_count and can_skip_blank(state + 2, target)
            beta[state] += beta[state + 1] + (beta[state + 2] if can_skip else 0.0)


@inline
def is_greedy_decoding_wrong(
    scores: Pointer, target: Pointer, ignored: Pointer, frame_count: int, class_count: int
) -> bool:
    """Return whether the likeliest path in `scores` [frame, class] differs from the target."""
    blank = class_count - 1
    matched_count = 0
    previous = blank
    for frame in range(frame_count):
        row = frame * class_count
        best = 0
        for index in range(class_count):
            best = index if scores[row + index] > scores[row + best] else best
        for index in range(get_list_length(ignored)):
            best = blank if best == ignored[index] else best
        if best != previous and best != blank:
            if target[matched_count] != best:
                return True
            matched_count += 1
        previous = best
    return target[matched_count] != abi.END_OF_LIST


@inline
def subtract_posteriors(
    gradient: Pointer,
    probabilities: Pointer,
    posteriors: Pointer,
    target: Pointer,
    ignored: Pointer,
    frame_count: int,
    class_count: int,
    scale: float,
) -> None:
    """Subtract scale · `posteriors` [frame, state] from `gradient` [class, frame], by class.

    The blank states' posterior is divided between the blank and the ignored classes, in proportion
    to their probabilities.
    """
    state_count = 2 * get_list_length(target) + 1
    blank = class_count - 1
    for frame in range(frame_count):
        blank_total = 0.0
        for state in range(state_count):
            posterior = scale * posteriors[frame * state_count + state]
            if state & 1:
                gradient[target[state >> 1] * frame_count + frame] -= posterior
            else:
                blank_total += posterior
        remainder = blank_total
        if blank_total:
            row = frame * class_count
            for index in range(get_list_length(ignored)):
                part = (
                    blank_total * probabilities[row + ignored[index]] / probabilities[row + blank]
                )
                gradient[ignored[index] * frame_count + frame] -= part
                remainder -= part
        gradient[blank * frame_count + frame] -= remainder


@kernel
def ctc_loss(
    logits: Address,
    scores: Address,
    gradients: Address,
    row_stride: int,
    records: Address,
    sample_count: int,
    class_count: int,
    frame_count: int,
    label_smoothing: Address,
    coefficients: Address,
    workspace: Address,
) -> None:
    """Write each sample's scores and gradient, and put its loss and prediction in its result row.

    A sample whose target is too long for the frames gets no loss and no gradient.

    logits:          float32 [sample, class, frame], with samples `row_stride` bytes apart
    scores:          float32 [sample, frame, class], the probabilities
    gradients:       laid out like `logits`, times COEF_GRADIENT_SCALE
    label_smoothing: float32 [1]
    workspace:       float64 [frames · classes + (frames + 1) · (2 · frames + 1)]
    """
    gradient_scale = as_float32(coefficients)[abi.COEF_GRADIENT_SCALE]
    smoothing = as_float32(label_smoothing)[0]
    score_count = class_count * frame_count
    max_state_count = 2 * frame_count + 1
    probabilities = as_float64(workspace)
    beta = as_float64(workspace + score_count * FLOAT64_BYTES)
    alpha = as_float64(workspace + (score_count + max_state_count) * FLOAT64_BYTES)
    for sample in range(sample_count):
        sample_logits = as_float32(logits + sample * row_stride)
        sample_scores = as_float32(scores + sample * row_stride)
        gradient = as_float32(gradients + sample * row_stride)
        record = get_record(records, sample)
        softmax_by_frame(sample_logits, probabilities, frame_count, class_count)
        for index in range(score_count):
            sample_scores[index] = probabilities[index]
            gradient[index] = 0.0
        result = as_float32(record[abi.RECORD_RESULT])
        label = record[abi.RECORD_LABEL]
        result[abi.RESULT_LOSS] = 0.0
        result[abi.RESULT_PREDICTION] = 0.0
        if label == abi.NO_LABEL:
            continue

        target = as_int32(label)
        target_length = get_list_length(target)
        ignored = as_int32(label + (target_length + 1) * INT32_BYTES)
        result[abi.RESULT_PREDICTION] = is_greedy_decoding_wrong(
            sample_scores, target, ignored, frame_count, class_count
        )
        if count_required_frames(target, target_length) > frame_count:
            continue

        for frame in range(frame_count):
            row = frame * class_count
            for index in range(class_count):
                smoothed = probabilities[row + index] - smoothing / class_count
                gradient[index * frame_count + frame] = gradient_scale * smoothed
            for index in range(get_list_length(ignored)):  # they count as the blank
                probabilities[row + class_count - 1] += probabilities[row + ignored[index]]
        state_count = 2 * target_length + 1
        result[abi.RESULT_LOSS] = ctc_forward(
            probabilities, alpha, target, state_count, frame_count, class_count
        )
        ctc_backward(probabilities, alpha, beta, target, state_count, frame_count, class_count)
        scale = gradient_scale * (1 - smoothing)
        subtract_posteriors(
            gradient, probabilities, alpha, target, ignored, frame_count, class_count, scale
        )

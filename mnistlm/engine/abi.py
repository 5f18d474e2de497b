"""The binary interface between the compiler, the runtime and the compiled kernels.

An encoded op is a row of int64: the kernel's address, then its arguments. Each argument is stored
as `value * SPACE_COUNT + space`, and the scheduler adds the base address of that memory space
before the call.
"""

from enum import StrEnum
from typing import Annotated

FLOAT32_BYTES = 4
FLOAT64_BYTES = 8
INT16_BYTES = 2
INT32_BYTES = 4
INT64_BYTES = 8

MAX_ARGUMENT_COUNT = 14
OP_FIELD_COUNT = 1 + MAX_ARGUMENT_COUNT

# Memory spaces.
SPACE_FIXED = 0  # base address 0: plain integers, weights and constant tables
SPACE_SCRATCH = 1  # the thread's activations
SPACE_SLOT = 2  # what the current block of samples saves for a later phase
SPACE_BATCH = 3  # the slot of the batch's first block
SPACE_STEP = 4  # the current step's coefficients
SPACE_RECORDS = 5  # the record of the current block's first sample
SPACE_CACHE = 6  # what the current block keeps between runs on the same samples
SPACE_BITS = 3  # low bits of an encoded argument
SPACE_COUNT = 1 << SPACE_BITS


class ParameterKind(StrEnum):
    """The type of a kernel parameter. All three are passed as int64."""

    ADDRESS = "address"
    OPTIONAL_ADDRESS = "optional address"  # 0 if absent
    INTEGER = "integer"


# Annotations of kernel parameters. A plain `int` is an INTEGER.
Address = Annotated[int, ParameterKind.ADDRESS]
OptionalAddress = Annotated[int, ParameterKind.OPTIONAL_ADDRESS]

# Fields of a sample's record (int64).
RECORD_IMAGE = 0  # address of its uint8 pixels
RECORD_LABEL = 1  # class index; for CTC, the address of its label list
RECORD_RNG_KEY = 2  # determines its augmentation and dropout masks
RECORD_RESULT = 3  # address of its result row
RECORD_FIELD_COUNT = 4
RECORD_BYTES = RECORD_FIELD_COUNT * INT64_BYTES
NO_LABEL = -1  # the sample gets no loss and no gradient
# A CTC label list is int32: the target's classes, END_OF_LIST, the classes that count as blanks
# (the ignored classes), and END_OF_LIST again.
END_OF_LIST = -1

# Fields of a sample's result row (float32).
RESULT_LOSS = 0
RESULT_PREDICTION = 1  # class index; for CTC, 1 if the greedy decoding is wrong, and otherwise 0
RESULT_SCORES = 2  # the first of the scores, or of whatever else the program reads or writes

# Fields of a step's coefficients (float32).
COEF_SEVERITY = 0  # scales every augmentation
COEF_GRADIENT_SCALE = 1  # multiplies the gradient of the loss
COEF_LEARNING_RATE = 2
COEF_ADAM_RATE = 3  # the learning rate times Adam's bias correction
# A GEMM kernel reads three consecutive fields: either those of the weights or those of the biases.
COEF_DECAY_FACTOR = 4  # 1 − weight decay
COEF_MOMENTUM = 5
COEF_MAX_STEP = 6  # limit on the change of one weight in one step
COEF_BIAS_DECAY_FACTOR = 7
COEF_BIAS_MOMENTUM = 8
COEF_BIAS_MAX_STEP = 9
COEF_FIELD_COUNT = 10

# Fields of a job (int64), which is the scheduler's input.
JOB_STEP_COUNT = 0
JOB_TASKS = 1  # address of the task table
JOB_PHASE_COUNT = 2
JOB_PHASE_STARTS = 3  # address of int64 [phase + 1]: each phase's first task, then the task count
JOB_COUNTERS = 4  # address of zeroed atomic counters: one for the job, then one per task
JOB_INDEPENDENT_STEPS = 5  # nonzero if each thread runs whole steps
JOB_RECORDS = 6  # address of the first step's records
JOB_RECORDS_STRIDE = 7  # bytes between the records of consecutive steps
JOB_COEFFICIENTS = 8  # address of the first step's coefficients
JOB_COEFFICIENTS_STRIDE = 9  # 0 if all steps have the same coefficients
JOB_CACHE = 10  # address of the first step's cache
JOB_CACHE_STRIDE = 11
JOB_FIELD_COUNT = 12
COUNTER_STRIDE = 128  # bytes, so that no two counters share a cache line

# Fields of a row of the task table (int64).
TASK_OPS = 0  # address of its encoded ops
TASK_OP_COUNT = 1
TASK_SLOT_OFFSET = 2  # bytes from the batch's first slot
TASK_RECORDS_OFFSET = 3  # bytes from the step's first record
TASK_CACHE_OFFSET = 4  # bytes from the step's cache
TASK_FIELD_COUNT = 5

# Rows of the optimizer state, which are `state_stride` bytes apart.
STATE_WEIGHTS = 0
STATE_STEP_SIZES = 1  # per-weight multiplier of the learning rate
STATE_VELOCITY = 2  # momentum buffer, or Adam's first moment
STATE_SECOND_MOMENT = 3  # Adam only
STATE_GRADIENT = 4  # for a step that is not fused into the gradient's GEMM
STATE_PRECONDITIONED = 5  # the direction after its product with the Kronecker factors

# What a GEMM or sparse kernel does with each sum s and its output element c.
MODE_STORE = 0  # c = s
MODE_ADD = 1  # c += s
MODE_ADD_SQUARES = 2  # c += s², squared in each lane before the lanes are summed
MODE_SGD_STEP = 3  # c is a weight, and s is its gradient times the learning rate
MODE_MOMENTUM_STEP = 4  # the same, with momentum
MODE_STORE_RELU = 5  # c = max(s, 0)

# Fields of a depthwise convolution's segment (int32): some taps, at some positions.
SEGMENT_MAX_TAPS = 9
SEGMENT_START = 0  # its range in the table of positions
SEGMENT_STOP = 1
SEGMENT_TAP_COUNT = 2
SEGMENT_IS_FIRST = 3  # no earlier segment has these positions
SEGMENT_IS_LAST = 4  # no later segment has them
SEGMENT_X_OFFSETS = 5  # for each tap, bytes from the position; 0 for an unused tap
SEGMENT_WEIGHT_OFFSETS = SEGMENT_X_OFFSETS + SEGMENT_MAX_TAPS  # bytes from the first weight
SEGMENT_FIELD_COUNT = SEGMENT_WEIGHT_OFFSETS + SEGMENT_MAX_TAPS

# A kernel identifies an activation or a loss by its index in these tuples.
ACTIVATIONS = ("relu", "leaky-relu", "gelu", "tanh", "scaled-tanh", "logistic", "relu6", "silu")
ACTIVATION_RELU = ACTIVATIONS.index("relu")
ACTIVATION_LEAKY_RELU = ACTIVATIONS.index("leaky-relu")
ACTIVATION_GELU = ACTIVATIONS.index("gelu")
ACTIVATION_SCALED_TANH = ACTIVATIONS.index("scaled-tanh")
ACTIVATION_LOGISTIC = ACTIVATIONS.index("logistic")
ACTIVATION_RELU6 = ACTIVATIONS.index("relu6")
ACTIVATION_SILU = ACTIVATIONS.index("silu")

LOSSES = ("cross-entropy", "map", "squared-error", "binary-cross-entropy", "distance")
LOSS_CROSS_ENTROPY = LOSSES.index("cross-entropy")
LOSS_MAP = LOSSES.index("map")  # LeNet-5's maximum a posteriori criterion
LOSS_SQUARED_ERROR = LOSSES.index("squared-error")
LOSS_BINARY_CROSS_ENTROPY = LOSSES.index("binary-cross-entropy")
LOSS_DISTANCE = LOSSES.index("distance")

# The augmentation parameters (float32) that `sample_warp` writes after a warp's coefficients.
AUGMENT_ANGLE = 0  # radians
AUGMENT_SCALE_X = 1  # relative change
AUGMENT_SCALE_Y = 2
AUGMENT_SHEAR = 3
AUGMENT_THICKNESS = 4  # from −1 (erode the strokes) to 1 (dilate them)
AUGMENT_FLIP = 5  # the image is mirrored if this is negative
AUGMENT_BRIGHTNESS = 6  # fraction of the pixel range
AUGMENT_CONTRAST = 7  # relative change
AUGMENT_FIELD_COUNT = 8

# The input of `rasterize_line` (float32): the line's fields, then the fields of each glyph.
LINE_FIELD_NAMES = (
    "paper",  # index of the background texture
    "paper_gain",
    "grain",  # index of the noise texture, which is added to strokes and background
    "grain_gain",
    "pressure",  # index of the texture that attenuates the strokes
    "pressure_gain",
    "sheet_row",  # offset of the line in all three textures
    "sheet_column",
    "paper_left",  # first and last column of the paper; columns outside are 0
    "paper_right",
    "contrast_gain",
)
GLYPH_FIELD_NAMES = (
    "glyph",  # index of the glyph
    "stamped",  # nonzero to draw its bitmap, and 0 to draw its stroke points
    "ink",  # intensity, from 0 (the glyph is skipped) to 1
    "x_by_u",  # affine transform from the glyph's (u, v) to the line's (x, y)
    "x_by_v",
    "x",
    "y_by_u",
    "y_by_v",
    "y",
    "pen",  # horizontal radius of the pen, in pixels
    "nib",  # its horizontal radius divided by its vertical radius
    "floor",  # the bitmap level, from 0 to 1, at which coverage starts
    "blur",  # width of the edge: in bitmap levels, or in pixels for stroke points
)
GLYPH_CELL_SIZE = 34  # side of a glyph's bitmap in pixels, including a blank border
TEXTURE_HEIGHT = 64
TEXTURE_WIDTH = 256

BATCH_NORM_EPSILON = 1e-5  # added to the variance
ADAM_BETA2 = 0.999  # decay rate of the second moment

"""The C function that inverts and resizes a raw crop as training did, and a test vector for it."""

from fractions import Fraction
from string import Template
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from mnistlm.imaging import PreprocessConfig
from mnistlm.imaging.config import MID_GRAY, PreprocessOverrides
from mnistlm.imaging.pixel_range import UINT8_RANGE
from mnistlm.imaging.preprocess import MAX_DARK_BORDER, preprocess_images
from mnistlm.models import Model
from mnistlm.models.quantized import QuantizedModel

MAX_CROP_SIDE = 4096  # pixels; with this limit the filter's arithmetic fits 64 bits
TEST_CROP_SIZE = 19, 23  # (height, width)
TEST_CROP_BORDER = 2  # pixels of light background, so that the test covers inversion

# Pillow's bicubic resampling of 8-bit images: Keys' kernel with a = -0.5, widened when shrinking,
# with weights rounded to 22 fractional bits; first along rows, rounded to bytes, then down columns.
RESAMPLING_FUNCTIONS = """\
/* The filter for one output index along an axis: a range of source indices, and its total. */
typedef struct { int32_t first, last; int64_t total; } resampling_window;

/* Returns a source index's unnormalized bicubic weight for an output index. */
static int64_t get_cubic_weight(int32_t source, int32_t target, int32_t from, int32_t to)
{
    int64_t n = (2 * source + 1) * to - (2 * target + 1) * from, d = 2 * (from > to ? from : to);
    n = n < 0 ? -n : n; /* the distance is n / d */
    if (n < d) return (3 * n - 5 * d) * n * n + 2 * d * d * d;
    return n < 2 * d ? ((5 * d - n) * n - 8 * d * d) * n + 4 * d * d * d : 0;
}

/* Finds the window of an output index, for resizing an axis of length `from` to `to`. */
static void find_window(resampling_window *window, int32_t target, int32_t from, int32_t to)
{
    int32_t center = (2 * target + 1) * from, radius = 4 * (from > to ? from : to);
    window->first = clip((center - radius) / (2 * to), 0, from - 1);
    window->last = clip((center + radius) / (2 * to), 0, from - 1);
    window->total = 0;
    for (int32_t i = window->first; i <= window->last; i++) {
        window->total += get_cubic_weight(i, target, from, to);
    }
}

/* Returns weight / total with 22 fractional bits, rounded half away from zero. */
static int32_t normalize_weight(int64_t weight, int64_t total)
{
    int64_t scaled = weight * ((int32_t)1 << 22);
    return (int32_t)((scaled + (weight < 0 ? -total : total) / 2) / total);
}"""

PREPROCESS_FUNCTION = Template("""\
$signature
{
    enum { ROWS = $rows, COLUMNS = $columns, CHANNELS = $channels, BLOCK_ROWS = 16 };
    const int32_t half = (int32_t)1 << 21;
    resampling_window row_windows[ROWS], window;
    int32_t sums[ROWS][CHANNELS], block[BLOCK_ROWS][CHANNELS];
    if (width < 1 || width > $max_side || height < 1 || height > $max_side) return -1;
    const int32_t inversion = $inversion; /* 255 to invert, or 0 */
    /* The resized crop is centered on zeros. One that has the input's size is left as it is. */
    const int is_full_size = height == ROWS && width == COLUMNS;
    const int32_t rows = is_full_size ? height : $content_rows;
    const int32_t columns = is_full_size ? width : $content_columns;
    for (int32_t i = 0; i < $pixel_bytes; i++) pixels[i] = 0;
    pixels += ((ROWS - rows + 1) / 2 * COLUMNS + (COLUMNS - columns + 1) / 2) * CHANNELS;
    for (int32_t row = 0; row < rows; row++) find_window(&row_windows[row], row, height, rows);
    for (int32_t column = 0; column < columns; column++) {
        find_window(&window, column, width, columns);
        for (int32_t i = 0; i < rows * CHANNELS; i++) sums[i / CHANNELS][i % CHANNELS] = half;
        for (int32_t top = 0; top < height; top += BLOCK_ROWS) {
            /* Resample a block of source rows at this column. */
            int32_t count = height - top < BLOCK_ROWS ? height - top : (int32_t)BLOCK_ROWS;
            for (int32_t i = 0; i < count * CHANNELS; i++) block[i / CHANNELS][i % CHANNELS] = half;
            for (int32_t x = window.first; x <= window.last; x++) {
                int64_t cubic = get_cubic_weight(x, column, width, columns);
                int32_t weight = normalize_weight(cubic, window.total);
                for (int32_t y = 0; y < count; y++) {
                    const uint8_t *source = crop + (top + y) * stride + x * CHANNELS;
                    for (int32_t c = 0; c < CHANNELS; c++) {
                        block[y][c] += weight * (source[c] ^ inversion);
                    }
                }
            }
            /* Add them to each output row whose window holds them. */
            for (int32_t row = 0; row < rows; row++) {
                int32_t first = row_windows[row].first > top ? row_windows[row].first : top;
                for (int32_t y = first; y <= row_windows[row].last && y < top + count; y++) {
                    int64_t cubic = get_cubic_weight(y, row, height, rows);
                    int32_t weight = normalize_weight(cubic, row_windows[row].total);
                    for (int32_t c = 0; c < CHANNELS; c++) {
                        sums[row][c] += weight * clip(block[y - top][c] >> 22, 0, 255);
                    }
                }
            }
        }
        for (int32_t row = 0; row < rows; row++) {
            uint8_t *pixel = pixels + (row * COLUMNS + column) * CHANNELS;
            for (int32_t c = 0; c < CHANNELS; c++) {
                pixel[c] = (uint8_t)clip(sums[row][c] >> 22, 0, 255);
            }
        }
    }
    return 0;
}""")

POLARITY_FUNCTION = Template("""\
/* Inverts as in training, unless that would leave a light border. Returns 255 to invert, or 0. */
static int32_t get_inversion(const uint8_t *crop, int32_t width, int32_t height, int32_t stride)
{
    int64_t sum = 0, count = 0;
    for (int32_t y = 0; y < height; y++) {
        int32_t step = y == 0 || y == height - 1 || width == 1 ? 1 : width - 1;
        for (int32_t x = 0; x < width; x += step) {
            const uint8_t *source = crop + y * stride + x * $channels;
            for (int32_t c = 0; c < $channels; c++, count++) sum += source[c] ^ $default;
        }
    }
    int is_light = sum * $light_denominator > count * $light_numerator;
    int would_be_dark = (255 * count - sum) * $dark_denominator <= count * $dark_numerator;
    return is_light && would_be_dark ? 255 - $default : $default;
}""")


class VerificationVector(NamedTuple):
    """A raw crop, and the scores that it must give after preprocessing."""

    crop: np.ndarray  # uint8 [height, width] or [height, width, channel]
    scores: np.ndarray  # int32 or float32 [class]


def needs_cleaning(config: PreprocessConfig) -> bool:
    """Whether `predict` crops and centers a raw image, which the exported C cannot do."""
    return config.mode == "clean" or (config.mode == "auto" and config.normalization is not None)


def preprocess_crop(crop: np.ndarray, config: PreprocessConfig) -> np.ndarray:
    """Return the pixels that the generated function computes for one uint8 crop."""
    overrides = PreprocessOverrides(pixel_range=UINT8_RANGE)
    return preprocess_images(crop[None], _get_device_config(config), overrides).images[0]


def generate_preprocessing_functions(config: PreprocessConfig, signature: str) -> list[str]:
    """Return the definition of the function with `signature`, after those that it calls."""
    config = _get_device_config(config)
    functions = [RESAMPLING_FUNCTIONS]
    default_inversion = 255 if config.inverted else 0
    inversion = str(default_inversion)
    if config.max_border_mean is not None:
        # The limit is the mean of one training image's border, so it is a small fraction.
        limit = Fraction(config.max_border_mean).limit_denominator()
        light = max(limit, Fraction(MID_GRAY))
        dark = max(limit, Fraction(MAX_DARK_BORDER))
        polarity_function = POLARITY_FUNCTION.substitute(
            channels=config.channels,
            default=default_inversion,
            light_numerator=light.numerator,
            light_denominator=light.denominator,
            dark_numerator=dark.numerator,
            dark_denominator=dark.denominator,
        )
        functions.append(polarity_function)
        inversion = "get_inversion(crop, width, height, stride)"
    preprocess_function = PREPROCESS_FUNCTION.substitute(
        signature=signature,
        rows=config.size[0],
        columns=config.size[1],
        content_rows=config.content_size[0],
        content_columns=config.content_size[1],
        channels=config.channels,
        max_side=MAX_CROP_SIDE,
        inversion=inversion,
        pixel_bytes=np.prod(config.shape),
    )
    return [*functions, preprocess_function]


def compute_verification_vector(model: Model) -> VerificationVector:
    """Return random pixels inside a light border, and the model's scores for them."""
    config = model.preparation
    rng = np.random.RandomState(0)  # a stream that NumPy never changes
    crop = rng.randint(0, 256, (*TEST_CROP_SIZE, *config.shape[2:])).astype(np.uint8)
    is_border = np.ones(TEST_CROP_SIZE, bool)
    is_border[TEST_CROP_BORDER:-TEST_CROP_BORDER, TEST_CROP_BORDER:-TEST_CROP_BORDER] = False
    crop[is_border] |= 0xE0
    images = preprocess_crop(crop, config)[None]
    if isinstance(model, QuantizedModel):
        return VerificationVector(crop, model.predict_integer_scores(images, 1)[0])
    return VerificationVector(crop, model.predict_scores(images, 1)[0])


def _get_device_config(config: PreprocessConfig) -> PreprocessConfig:
    """Return the config without cleaning, and in mode "none" also without inversion."""
    if config.mode == "none":
        config = replace(config, inverted=False, max_border_mean=None)
    return replace(config, mode="fit", normalization=None)

"""Background textures for synthetic lines. Lengths are in pixels of a line of height 32."""

import numpy as np

from mnistlm.engine import LineRasterizer

# The texture table holds these three kinds, in this order.
PAPER_TEXTURE_COUNT = 224
GRAIN_TEXTURE_COUNT = 24
PRESSURE_TEXTURE_COUNT = 24  # they vary the intensity of the ink
SECURITY_PRINT_PERIOD_RANGE = 2.2, 7.5  # pixels, as on a cheque
GRID_SPACING_RANGE = 9.0, 45.0  # pixels, as on squared paper
TEXTURE_SHAPE = LineRasterizer.TEXTURE_SHAPE


def generate_textures() -> np.ndarray:
    """Return the texture table, float32 [texture, row, column]. It is the same on every call."""
    rng = np.random.RandomState(0)  # a stream that NumPy never changes
    generators = [_generate_guilloche] * 4 + [_generate_dots, _generate_grid, _generate_blotches]
    papers = [
        _normalize_texture(generators[index % len(generators)](rng))
        for index in range(PAPER_TEXTURE_COUNT)
    ]
    grains = [_generate_noise(rng, rng.uniform(0.2, 0.9)) for _ in range(GRAIN_TEXTURE_COUNT)]
    pressures = [
        0.4 + _generate_noise(rng, rng.uniform(1.5, 6)) / 3 for _ in range(PRESSURE_TEXTURE_COUNT)
    ]
    return np.array([*papers, *grains, *np.clip(pressures, 0, 1)], np.float32)


def sample_backgrounds(
    count: int, texture_probability: float, rng: np.random.Generator
) -> np.ndarray:
    """Return `count` line records with random textures, texture offsets and gains."""
    first_pressure_index = PAPER_TEXTURE_COUNT + GRAIN_TEXTURE_COUNT
    lines = np.zeros(count, LineRasterizer.LINE_DTYPE)
    lines["paper"] = rng.integers(PAPER_TEXTURE_COUNT, size=count)
    lines["grain"] = PAPER_TEXTURE_COUNT + rng.integers(GRAIN_TEXTURE_COUNT, size=count)
    lines["pressure"] = first_pressure_index + rng.integers(PRESSURE_TEXTURE_COUNT, size=count)
    lines["sheet_row"], lines["sheet_column"] = rng.integers(TEXTURE_SHAPE, size=(count, 2)).T
    is_textured = rng.random(count) < texture_probability
    lines["paper_gain"] = is_textured * rng.triangular(0, 0.17, 0.55, count)
    lines["grain_gain"] = rng.uniform(-0.03, 0.07, count).clip(0)
    lines["pressure_gain"] = rng.uniform(-0.4, 0.7, count).clip(0)
    lines["contrast_gain"] = rng.uniform(0.85, 1.2, count) / (1 - lines["pressure_gain"] / 4)
    return lines


def _normalize_texture(texture: np.ndarray) -> np.ndarray:
    """Shift the median to 0, as preprocessing does for a real line, and scale into -1..1."""
    centered = texture - np.median(texture[::3, ::3])
    return centered / abs(centered).max()


def _generate_noise(rng: np.random.RandomState, sigma: float) -> np.ndarray:
    """Return white noise blurred by a Gaussian of `sigma` pixels, with unit variance."""
    row_frequencies = np.fft.fftfreq(TEXTURE_SHAPE[0])
    column_frequencies = np.fft.rfftfreq(TEXTURE_SHAPE[1])
    squared_frequencies = row_frequencies[:, None] ** 2 + column_frequencies**2
    response = np.exp(-2 * (np.pi * sigma) ** 2 * squared_frequencies)
    noise = np.fft.irfft2(np.fft.rfft2(rng.standard_normal(TEXTURE_SHAPE)) * response)
    return noise / noise.std()


def _generate_stripes(
    rng: np.random.RandomState, period: float, angle: float, amplitude: float, line_width: float
) -> np.ndarray:
    """Return parallel lines at `angle` radians that oscillate sideways by `amplitude` pixels."""
    y, x = np.indices(TEXTURE_SHAPE, np.float32)
    cosine = float(np.cos(angle))
    sine = float(np.sin(angle))
    along = x * cosine + y * sine
    across = y * cosine - x * sine
    phase = along / rng.uniform(2, 5) / (1 + amplitude) + rng.uniform(0, 7)
    across += amplitude * np.sin(phase)
    distance = abs((across / period + rng.uniform()) % 1 - 0.5) * period
    return np.exp(-((distance / line_width) ** 2))


def _generate_crossed_stripes(
    rng: np.random.RandomState, period: float, angle: float, line_width: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return two sets of straight lines at right angles to each other."""
    first = _generate_stripes(rng, period, angle, 0, line_width)
    second = _generate_stripes(rng, period, angle + np.pi / 2, 0, line_width)
    return first, second


def _generate_guilloche(rng: np.random.RandomState) -> np.ndarray:
    """Return one or two superimposed sets of fine wavy lines."""
    period = np.exp(rng.uniform(*np.log(SECURITY_PRINT_PERIOD_RANGE)))
    texture = np.zeros(TEXTURE_SHAPE)
    for _ in range(rng.randint(1, 3)):
        angle = rng.normal(0, 0.45)
        amplitude = rng.choice([0, 0.5, 1, 3, 8])
        texture += _generate_stripes(rng, period, angle, amplitude, rng.uniform(0.5, 0.9))
    return texture


def _generate_dots(rng: np.random.RandomState) -> np.ndarray:
    """Return a halftone screen of light or dark dots."""
    period = rng.uniform(*SECURITY_PRINT_PERIOD_RANGE)
    angle = rng.uniform(0, np.pi)
    first, second = _generate_crossed_stripes(rng, period, angle, line_width=0.9)
    return first * second * rng.choice([-1, 1])


def _generate_grid(rng: np.random.RandomState) -> np.ndarray:
    """Return the lines of squared paper."""
    spacing = rng.uniform(*GRID_SPACING_RANGE)
    angle = rng.normal(0, 0.03)
    line_width = rng.uniform(0.5, 1)
    return np.maximum(*_generate_crossed_stripes(rng, spacing, angle, line_width))


def _generate_blotches(rng: np.random.RandomState) -> np.ndarray:
    """Return low-frequency noise."""
    return _generate_noise(rng, rng.uniform(1, 12))

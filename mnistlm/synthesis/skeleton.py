"""Skeletonization: the center lines of strokes, so that a glyph can be redrawn with another pen."""

import numpy as np

UPSAMPLING_FACTOR = 2
GRID_SIZE = 64  # upsampled pixels per side, so that a binary row is one uint64
INK_THRESHOLD = 0.5  # fraction of an image's maximum
CHUNK_SIZE = 512  # images per pass, which then stay in the cache


def extract_skeletons(images: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Thin uint8 [image, side, side], whose ink lies in the central 32×32 pixels.

    Returns:
        point_counts: int [image], the number of skeleton points of each image.
        points: float32 [point, (x, y)] in pixels, image after image.
        stroke_radii: float [image], the mean half width of the strokes in pixels.
    """
    side = images.shape[1]
    grid_origin = (side - 1 - (GRID_SIZE - 1) / UPSAMPLING_FACTOR) / 2
    coordinates = np.arange(GRID_SIZE) / UPSAMPLING_FACTOR + grid_origin
    distances = abs(coordinates[:, None] - np.arange(side))
    bilinear_matrix = (1 - distances).clip(0).astype(np.float32)
    count_chunks, point_chunks, area_chunks = [], [], []
    for start in range(0, len(images), CHUNK_SIZE):
        chunk = images[start : start + CHUNK_SIZE].astype(np.float32)
        upsampled = bilinear_matrix @ chunk @ bilinear_matrix.T
        is_ink = upsampled > INK_THRESHOLD * upsampled.max(axis=(1, 2), keepdims=True)
        ink_rows = np.packbits(is_ink, axis=2, bitorder="little").view("<u8")[..., 0]
        skeleton_rows = _thin_bit_rows(ink_rows)
        is_skeleton = np.unpackbits(skeleton_rows.view(np.uint8), bitorder="little").view(bool)
        flat_indices = np.flatnonzero(is_skeleton)
        x = coordinates[flat_indices % GRID_SIZE]
        y = coordinates[flat_indices // GRID_SIZE % GRID_SIZE]
        point_chunks.append(np.stack([x, y], axis=1, dtype=np.float32))
        count_chunks.append(np.bitwise_count(skeleton_rows).sum(axis=1, dtype=int))
        area_chunks.append(np.bitwise_count(ink_rows).sum(axis=1))
    point_counts = np.concatenate(count_chunks)
    stroke_widths = np.concatenate(area_chunks) / point_counts.clip(1)
    return point_counts, np.concatenate(point_chunks), stroke_widths / 2 / UPSAMPLING_FACTOR


def _thin_bit_rows(rows: np.ndarray) -> np.ndarray:
    """Apply Guo and Hall's thinning (1989) to binary images stored as uint64 [image, row]."""
    padded = np.pad(rows, ((0, 0), (1, 1))).ravel()
    while True:
        previous = padded.copy()
        for from_east in (False, True):
            padded[1:-1] &= ~_find_removable_pixels(padded, from_east)
        if np.array_equal(previous, padded):
            return np.ascontiguousarray(padded.reshape(len(rows), -1)[:, 1:-1])


def _find_removable_pixels(rows: np.ndarray, from_east: bool) -> np.ndarray:
    """Mark the pixels of `rows[1:-1]` on one side of a stroke that neither end nor connect it.

    The neighbors of a pixel are named by compass direction.
    """
    n, s = rows[:-2], rows[2:]
    e, w = rows[1:-1] >> 1, rows[1:-1] << 1
    ne, nw = n >> 1, n << 1
    se, sw = s >> 1, s << 1
    has_run, has_two_runs, _ = _count_set_bits(
        ~n & (ne | e), ~e & (se | s), ~s & (sw | w), ~w & (nw | n)
    )
    _, has_two_pairs, has_all_pairs = _count_set_bits(nw | n, ne | e, se | s, sw | w)
    _, has_two_rotated, has_all_rotated = _count_set_bits(n | ne, e | se, s | sw, w | nw)
    keeps_connectivity = has_run & ~has_two_runs
    is_no_endpoint = has_two_pairs & has_two_rotated
    is_interior = has_all_pairs & has_all_rotated
    is_on_far_side = (n | ne | ~se) & e if from_east else (s | sw | ~nw) & w
    return keeps_connectivity & is_no_endpoint & ~is_interior & ~is_on_far_side


def _count_set_bits(
    a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return bit masks of where at least one, at least two, and all four operands are set."""
    at_least_two = (a & b) | (c & d) | ((a | b) & (c | d))
    return a | b | c | d, at_least_two, a & b & c & d

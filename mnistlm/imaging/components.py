"""The connected components of a foreground. Boxes are (top, left, bottom, right) in pixels."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

EIGHT_CONNECTIVITY = np.ones((3, 3), bool)
MAX_COMPONENT_COUNT = 3000  # the heaviest are kept; the rest can only be specks
DISTANCE_POINT_COUNT = 150  # of a component's pixels, from which its distance to another is taken
MIN_FRAME_EXTENT = 24  # pixels
MIN_FRAMED_HEIGHT = 0.3  # of a frame's content, over the frame's shorter side
MIN_FRAMED_INTENSITY = 0.4  # of a frame's content, over the frame's

Selection = np.ndarray | list[int]  # indices into the arrays of Components, or a mask of them


@dataclass
class Components:
    """M connected components.

    Attributes:
        foreground: float32 [H, W], in which they were found.
        label_image: int [H, W], the id of the component at each pixel, or 0. It may also hold the
            ids of components that have been dropped.
        ids: int [M], ascending.
        boxes: int [M, 4].
        mass: float [M], the sum of the foreground over each.
        intensity: float [M], the mean of the foreground over each, weighted by itself.
    """

    foreground: np.ndarray
    label_image: np.ndarray
    ids: np.ndarray
    boxes: np.ndarray
    mass: np.ndarray
    intensity: np.ndarray

    @property
    def extent(self) -> np.ndarray:
        """int [M]: the longer side of each box."""
        return (self.boxes[:, 2:] - self.boxes[:, :2]).max(axis=1)

    @property
    def touches_border(self) -> np.ndarray:
        """bool [M]: whether each reaches the edge of the image."""
        return ((self.boxes[:, :2] == 0) | (self.boxes[:, 2:] == self.foreground.shape)).any(axis=1)

    @property
    def center_offset(self) -> np.ndarray:
        """float [M]: each box's distance from the image's center; the middle of a side is at 1."""
        offsets = (self.boxes[:, :2] + self.boxes[:, 2:]) / self.foreground.shape - 1
        return np.hypot(offsets[:, 0], offsets[:, 1])

    def select(self, selection: Selection) -> "Components":
        """Return the selected components, which share this object's images."""
        arrays = (self.ids, self.boxes, self.mass, self.intensity)
        return Components(self.foreground, self.label_image, *(each[selection] for each in arrays))

    def get_union_box(self, selection: Selection) -> np.ndarray:
        """Return int [4]: the box around the selected components."""
        boxes = self.boxes[selection]
        return np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])

    def to_mask(self) -> np.ndarray:
        """Return bool [H, W]: the pixels of all the components."""
        return np.isin(self.label_image, self.ids)

    def measure_distance(self, index: int, other_index: int) -> float:
        """Return the least distance between two components, to within a few pixels."""
        differences = self._sample_points(index)[:, None] - self._sample_points(other_index)
        return float(np.sqrt((differences**2).sum(axis=2).min()))

    def _sample_points(self, index: int) -> np.ndarray:
        top, left, bottom, right = self.boxes[index]
        points = np.argwhere(self.label_image[top:bottom, left:right] == self.ids[index])
        return points[:: len(points) // DISTANCE_POINT_COUNT + 1] + self.boxes[index, :2]

    def crop(self, selection: Selection) -> tuple[np.ndarray, int, int]:
        """Return the selection's foreground with a margin of one pixel, and its top and left."""
        box = np.add(self.get_union_box(selection), (-1, -1, 1, 1))
        top, left, bottom, right = np.maximum(box, 0).tolist()
        is_selected = np.zeros(self.ids[-1] + 2, bool)  # the last entry stands for all higher ids
        is_selected[self.ids[selection]] = True
        mask = is_selected.take(self.label_image[top:bottom, left:right], mode="clip")
        return self.foreground[top:bottom, left:right] * ndimage.maximum_filter(mask, 3), top, left


def find_components(
    foreground: np.ndarray,
    threshold: float | np.ndarray,
    max_count: int | None = MAX_COMPONENT_COUNT,
) -> Components:
    """Return the `max_count` heaviest components above `threshold`, a scalar or [H, W]."""
    mask = foreground > threshold
    label_image, _ = ndimage.label(mask, EIGHT_CONNECTIVITY)
    pixel_ids = label_image[mask]
    values = foreground[mask]
    mass = np.bincount(pixel_ids, values)[1:]
    intensity = np.bincount(pixel_ids, values * values)[1:] / mass
    indices = np.sort(np.argsort(-mass, kind="stable")[:max_count])
    all_slices = ndimage.find_objects(label_image)
    slices = [all_slices[index] for index in indices]
    corners = [(rows.start, columns.start, rows.stop, columns.stop) for rows, columns in slices]
    boxes = np.array(corners, int).reshape(-1, 4)
    return Components(
        foreground, label_image, indices + 1, boxes, mass[indices], intensity[indices]
    )


def compute_box_distances(boxes: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return float [M]: the distance from each of `boxes` [M, 4] to `box` [4]; 0 if they meet."""
    gaps = np.maximum(boxes[:, :2] - box[2:], box[:2] - boxes[:, 2:]).clip(0)
    return np.hypot(gaps[:, 0], gaps[:, 1])


def remove_frames(components: Components) -> Components:
    """Drop each rectangle or ring that is drawn around another component."""
    boxes = components.boxes
    heights = boxes[:, 2] - boxes[:, 0]
    is_frame = np.zeros(len(boxes), bool)
    for index in np.flatnonzero(components.extent > MIN_FRAME_EXTENT):
        top, left, bottom, right = boxes[index]
        is_content = ((boxes[:, :2] > (top, left)) & (boxes[:, 2:] < (bottom, right))).all(axis=1)
        is_content &= heights > MIN_FRAMED_HEIGHT * min(bottom - top, right - left)
        is_content &= components.intensity > MIN_FRAMED_INTENSITY * components.intensity[index]
        if is_content.any():
            labels = components.label_image[top:bottom, left:right]
            enclosed_ids = labels[ndimage.binary_fill_holes(labels == components.ids[index])]
            is_frame[index] = np.isin(components.ids[is_content], enclosed_ids).any()
    return components.select(~is_frame)

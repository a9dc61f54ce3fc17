"""A coarse grid over the moving pixels of all frames, and the flow between its cells."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fourdgs.optimisation.handheld.flow import FlowClip, get_pixel_centers

CLIP_CELL_COUNT, FRAME_CELL_RANGE = 16_000, (30, 400)  # the most moving cells of the clip, and so of one frame
MIN_CELL_SIDE = 5  # pixels
CORRELATION_SIDE = 0.12  # of the image's side: a square of this size is one independent observation
MIN_COVERAGE = 0.1  # of a cell


class CellFlow(NamedTuple):
    """For each cell, toward the previous or the next frame."""

    own_rays: np.ndarray  # [N, 3] to the cell, with a depth of 1
    rays: np.ndarray  # [N, 3] from the other frame's camera to the target, with a depth of 1 there
    baselines: np.ndarray  # [N, 3] to the other frame's camera; all are in the axes of the cell's own camera
    intervals: np.ndarray  # [N] in median frame intervals; positive
    successors: np.ndarray  # [N] the cell at the target, or the cell itself if there is none
    confidence: np.ndarray  # [N] from 0 to 1; 0 without a successor


class CellGrid:
    """Numbers the cells that hold moving pixels, frame by frame."""

    def __init__(self, clip: FlowClip, masks: list[np.ndarray]) -> None:
        height, width = masks[0].shape
        cell_count = np.clip(CLIP_CELL_COUNT / len(masks), *FRAME_CELL_RANGE)
        area = max(max(map(np.count_nonzero, masks)) / cell_count, MIN_CELL_SIDE**2)
        self.clip, self.masks = clip, masks
        self.size = max(2, round(width / math.sqrt(area))), max(2, round(height / math.sqrt(area)))
        coverage = np.stack([self._reduce(mask) for mask in masks])
        self.is_used = coverage > MIN_COVERAGE
        self.coverage = coverage[self.is_used].astype(float)
        self.nodes = np.where(self.is_used, np.cumsum(self.is_used).reshape(self.is_used.shape) - 1, -1)
        self.cell_side = 1 / math.sqrt(math.prod(self.size))  # of the image's side
        self.weights = self.coverage * (self.cell_side / CORRELATION_SIDE) ** 2  # in independent observations
        self.frame_indices = self.is_used.nonzero()[0]

    def __len__(self) -> int:
        return len(self.coverage)

    def _reduce(self, values: np.ndarray) -> np.ndarray:
        import cv2

        return cv2.resize(values.astype(np.float32), self.size, interpolation=cv2.INTER_AREA)

    def average(self, index: int, values: np.ndarray, weights: np.ndarray | float = 1.0) -> np.ndarray:
        """Return the weighted mean of `values` [H, W] over the moving pixels of each cell of frame `index`."""
        weights, is_used = self.masks[index] * (weights + np.float32(1e-6)), self.is_used[index]
        return (self._reduce(values * weights)[is_used] / self._reduce(weights)[is_used]).astype(float)

    def average_all(self, maps: Iterable[np.ndarray], weights: list[np.ndarray] | None = None) -> np.ndarray:
        """Return [N] from each frame's map."""
        return np.concatenate(
            [self.average(i, values, weights[i] if weights else 1.0) for i, values in enumerate(maps)]
        )

    def get_pairs(self, row_step: int, column_step: int) -> np.ndarray:
        """Return [2, M]: the cells that are a step apart within a frame, with moving cells all along that step."""
        step_count = max(abs(row_step), abs(column_step))
        padded = np.pad(self.nodes, ((0, 0), (step_count,) * 2, (step_count,) * 2), constant_values=-1)
        frames, rows, columns = self.is_used.nonzero()
        offsets = step_count + np.linspace((0, 0), (row_step, column_step), step_count + 1).round().astype(int)
        paths = padded[frames, rows + offsets[:, :1], columns + offsets[:, 1:]]
        return paths[[0, -1]][:, (paths >= 0).all(0)]

    def compute_flow(self, direction: int) -> CellFlow:
        """Return the flow toward the next (`direction` 1) or previous (-1) frame."""
        from scipy import ndimage

        clip, parts = self.clip, []
        median_interval = np.median(np.diff(np.unique(clip.times)))
        for index, camera in enumerate(clip.cameras):
            nodes, other = self.nodes[index][self.is_used[index]], int(np.clip(index + direction, 0, len(clip) - 1))
            centers, interval = (
                get_pixel_centers(camera.height, camera.width),
                abs(clip.times[other] - clip.times[index]),
            )
            targets, weights = centers, np.zeros(centers.shape[:2], np.float32)
            if interval and self.is_used[other].any():
                targets, weights = clip.get_targets(index, other), clip.compute_confidence(index, other)
            starts, ends = (
                np.column_stack([self.average(index, pixels[..., axis], weights) for axis in (0, 1)])
                for pixels in (centers, targets)
            )
            columns, rows = (
                (ends * self.size / (camera.width, camera.height)).astype(int).clip(0, np.subtract(self.size, 1)).T
            )
            distances, nearest = ndimage.distance_transform_edt(~self.is_used[other], return_indices=True)
            confidence = self.average(index, weights) * (distances[rows, columns] <= 1)
            successors = np.where(confidence > 0, self.nodes[other][*nearest[:, rows, columns]], nodes)
            rays = [
                (source.unproject(pixels, np.ones(len(nodes))) - source.position) @ camera.rotation.T
                for source, pixels in ((camera, starts), (clip.cameras[other], ends))
            ]
            baselines = np.tile(camera.rotation @ (clip.cameras[other].position - camera.position), (len(nodes), 1))
            parts.append(
                (*rays, baselines, np.full(len(nodes), interval / median_interval or 1), successors, confidence)
            )
        return CellFlow(*map(np.concatenate, zip(*parts, strict=True)))

    def interpolate(self, index: int, values: np.ndarray) -> np.ndarray:
        """Return [H, W] from the cells' `values` [N]."""
        import cv2
        from scipy import ndimage

        nearest = ndimage.distance_transform_edt(~self.is_used[index], return_distances=False, return_indices=True)
        return cv2.resize(values[self.nodes[index][*nearest]].astype(np.float32), self.masks[index].shape[::-1])

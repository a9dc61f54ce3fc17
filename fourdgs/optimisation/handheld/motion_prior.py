"""Residuals on the log inverse depths of moving cells: their paths are slow and smooth, and their size is constant."""

import math
from collections.abc import Iterator

import numpy as np

from fourdgs.optimisation.handheld.cells import CellFlow, CellGrid
from fourdgs.optimisation.handheld.least_squares import DIFFERENCE, Term

MIN_MOTION_STD = 0.7  # pixels and frames
VELOCITY_WEIGHT, ACCELERATION_WEIGHT = 0.05, 2.5
AXIAL_SPEED_FACTOR, INITIAL_AXIAL_SPEED_FACTOR = 3.0, 20.0  # the latter lets the change of size show that speed first
AXIAL_EXPONENT = 0.75  # of the loss; at an occlusion, the flow links two objects
STRETCH_STD, STRETCH_WEIGHT = 0.06, 30.0
STRETCH_SPAN = 0.06  # of the image's side, between the cells of a pair
CLIP_MEAN_WEIGHT = 0.05  # in a region's mean, in independent observations


class MotionPrior:
    def __init__(self, grid: CellGrid) -> None:
        from scipy import ndimage

        self._weights, self._nodes, self._focal_length = grid.weights, np.arange(len(grid)), grid.clip.cameras[0].fx
        self.flows = [grid.compute_flow(direction) for direction in (-1, 1)]
        within_frame = np.pad(np.ones((1, 3, 3)), ((1, 1), (0, 0), (0, 0)))
        self._regions = ndimage.label(grid.is_used, within_frame)[0][grid.is_used] - 1
        span = max(1, round(STRETCH_SPAN / grid.cell_side))
        steps = (0, span), (span, 0), (span, span), (span, -span), (0, 2 * span), (2 * span, 0)
        self._pairs = np.hstack([grid.get_pairs(*step) for step in steps])
        self._pair_weights = STRETCH_WEIGHT / len(steps) * grid.weights[self._pairs[0]]

    def compute_terms(self, solution: np.ndarray, progress: float) -> Iterator[Term]:
        """The losses become less convex as `progress` rises from 0 to 1."""
        velocities, variables, derivatives = zip(
            *(self._compute_velocity(solution, flow) for flow in self.flows), strict=True
        )
        axial_factor = AXIAL_SPEED_FACTOR + INITIAL_AXIAL_SPEED_FACTOR * (1 - progress) ** 2
        for side, flow in enumerate(self.flows):
            yield self._compute_stretch(solution, flow).apply_loss(STRETCH_STD, 0.5 + 0.5 * progress)
            weights = VELOCITY_WEIGHT * flow.confidence
            yield from self._weigh_motion(velocities[side], variables[side], derivatives[side], weights, axial_factor)
        weights = ACCELERATION_WEIGHT * self.flows[0].confidence * self.flows[1].confidence
        yield from self._weigh_motion(np.add(*velocities), np.vstack(variables), np.vstack(derivatives), weights, 1.0)

    def _compute_stretch(self, solution: np.ndarray, flow: CellFlow) -> Term:
        """The image distance of two cells is proportional to their inverse depth."""
        first, second = self._pairs
        before, after = (
            np.linalg.norm(rays[first] - rays[second], axis=1) + 1e-6 for rays in (flow.own_rays, flow.rays)
        )
        variables = np.stack([flow.successors[first], first])
        weights = self._pair_weights * flow.confidence[first] * flow.confidence[second]
        return Term(np.subtract(*solution[variables]) - np.log(after / before), variables, DIFFERENCE, weights)

    def _compute_velocity(self, solution: np.ndarray, flow: CellFlow) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the displacement [N, 3] in pixels per frame, its variables [2, N], and its derivatives [2, N, 3]."""
        scale = self._focal_length / flow.intervals[:, None]
        parallax = flow.baselines * np.exp(solution)[:, None]
        target = flow.rays * np.exp(solution - solution[flow.successors])[:, None]
        variables = np.stack([self._nodes, flow.successors])
        return scale * (parallax + target - flow.own_rays), variables, scale * np.stack([parallax + target, -target])

    def _weigh_motion(
        self,
        motion: np.ndarray,
        variables: np.ndarray,
        derivatives: np.ndarray,
        weights: np.ndarray,
        axial_factor: float,
    ) -> Iterator[Term]:
        """A region's observed `motion` [N, 3] tells how much of it to expect along each axis."""
        weights = self._weights * weights
        magnitudes = np.linalg.norm(motion[:, :2], axis=1) / math.sqrt(2), np.abs(motion[:, 2])
        lateral, axial = (self._pool_values(values, weights) for values in magnitudes)
        stds = np.hypot([lateral, lateral, np.hypot(lateral, axial) * axial_factor], MIN_MOTION_STD)
        for axis, exponent in enumerate((0, 0, AXIAL_EXPONENT)):
            yield Term(motion[:, axis], variables, derivatives[..., axis], weights).apply_loss(stds[axis], exponent)

    def _pool_values(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return each cell's blend of the weighted means of `values` [N] over its region and over the clip."""
        mean = np.average(values, weights=weights + 1e-9)
        sums = np.bincount(self._regions, values * weights) + CLIP_MEAN_WEIGHT * mean
        return ((sums / (np.bincount(self._regions, weights) + CLIP_MEAN_WEIGHT))[self._regions] + mean) / 2

"""The depth of moving content, which one camera cannot measure: robust least squares over cells of all frames.

At a wrong depth, an object inherits part of the camera's motion. The solution is the depth at which its path is
slow and smooth, its size is constant, and it lies in front of the static content, touching it where it nearly does.
The variables are log inverse depths, so their deviations are relative.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fourdgs.optimisation.handheld.cells import CORRELATION_SIDE, CellFlow, CellGrid
from fourdgs.optimisation.handheld.flow import FlowClip, map_in_threads
from fourdgs.optimisation.handheld.least_squares import DIFFERENCE, Term, compute_step
from fourdgs.optimisation.handheld.morphology import dilate_mask, fill_from_neighbors
from fourdgs.optimisation.handheld.motion_masks import compute_local_contrast
from fourdgs.optimisation.handheld.motion_prior import MotionPrior
from fourdgs.optimisation.handheld.rendered_view import RenderedView

ITERATION_COUNT, MAX_STEP = 20, 0.3
INITIAL_GAP, MIN_GAP_FACTOR = 0.1, 1.005  # to the background
SPATIAL_STD, FLOW_EDGE = 0.016, 1.5  # between adjacent cells; the difference of flow that quarters their coupling
CHROMA_EDGE = 0.03  # the same for a difference of chromaticity
DARK_LEVEL = 30  # of 765; below it, chromaticity is noise
MIN_COUPLINGS = 0.003, 0.05  # along rows and along columns: subjects overlap side by side, and stand on their feet
BOUND_STD, BOUND_WEIGHT = 0.02, 30.0
CONTACT_STD, CONTACT_WEIGHT = 0.03, 1.5
CONTACT_CONTRAST = 20.0  # of 255; an outline with less probably runs through an object whose other part is static
BACKGROUND_STD = 2.0  # decides only where there is no parallax
MEASURED_STD, ESTIMATED_STD = 0.002, 0.05
ESTIMATED_EDGE_WIDTH = 0.025  # of the image's side
THICKNESS = 0.7  # of a region without a depth map, as a fraction of its width
KNOWN_DEPTH_STD, FAILED_FLOW_DEPTH_STD = 0.005, 0.05
FLOATER_MARGIN = 0.03  # of the image's side
ROW_SAMPLE_COUNT, ROW_WINDOW = 60, 21


def solve_inverse_depths(clip: FlowClip, masks: list[np.ndarray], views: Sequence[RenderedView]) -> list[np.ndarray]:
    """Return each frame's inverse depth [H, W], which is meaningful within its mask."""
    grid = CellGrid(clip, masks)
    if not len(grid):
        return [view.inverse_depth for view in views]
    backgrounds = map_in_threads(_estimate_background, masks, views)
    shapes = [
        _estimate_shape(mask, view, camera.fx) for mask, view, camera in zip(masks, views, clip.cameras, strict=True)
    ]
    motion = MotionPrior(grid)
    surface = _SurfacePrior(grid, motion.flows, views, backgrounds, shapes)
    solution = surface.background + INITIAL_GAP
    for progress in np.minimum(1, np.arange(ITERATION_COUNT) / (0.6 * ITERATION_COUNT)):
        terms = [*surface.compute_terms(solution, progress), *motion.compute_terms(solution, progress)]
        solution = solution + compute_step(terms, len(grid)).clip(-MAX_STEP, MAX_STEP)
    results = (np.exp(shape + grid.interpolate(index, solution - surface.shape)) for index, shape in enumerate(shapes))
    return [
        np.maximum(result, MIN_GAP_FACTOR * background).astype(np.float16)
        for result, background in zip(results, backgrounds, strict=True)
    ]


def estimate_depth_std(clip: FlowClip, index: int, mask: np.ndarray, view: RenderedView) -> float:
    """Return the expected relative error of frame `index`. Without a depth map, all the evidence is from the flow."""
    if not mask.any() or (view.prior and view.prior.is_measured):
        return KNOWN_DEPTH_STD
    confidence = np.mean(
        [clip.compute_confidence(index, other)[mask].mean() for other in clip.get_adjacent_indices(index)]
    )
    return KNOWN_DEPTH_STD + FAILED_FLOW_DEPTH_STD * float(1 - confidence)


def _estimate_background(mask: np.ndarray, view: RenderedView) -> np.ndarray:
    """Return the inverse depth [H, W] behind `mask`, without floaters near the subject or holes in the ground."""
    import cv2
    from scipy.ndimage import median_filter

    inverse_depth, (height, width) = view.inverse_depth, mask.shape
    if (is_clear := ~dilate_mask(mask, FLOATER_MARGIN)).any():
        inverse_depth = np.minimum(inverse_depth, fill_from_neighbors(inverse_depth, is_clear))
    # Shadows spoil the ground's depth at the feet, but it is nearly constant along a row.
    columns = cv2.resize(view.inverse_depth, (ROW_SAMPLE_COUNT, height), interpolation=cv2.INTER_NEAREST_EXACT)
    return np.maximum(inverse_depth, cv2.resize(median_filter(columns, (3, ROW_WINDOW)), (width, height)))


def _estimate_shape(mask: np.ndarray, view: RenderedView, focal_length: float) -> np.ndarray:
    """Return the log inverse depth [H, W] up to an offset, from a depth map, or from the silhouette and disparity."""
    import cv2

    side = math.sqrt(mask.size)
    if view.prior is not None and view.prior.is_measured:
        return np.log(view.prior.inverse_depth)
    distance = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 3).clip(max=0.15 * side)
    inflated = THICKNESS / focal_length * cv2.GaussianBlur(distance, (0, 0), 0.008 * side)
    if view.prior is None or not mask.any():
        return inflated
    estimated = np.log(view.prior.inverse_depth)
    # An estimator blurs edges and misses thin parts, which leaves an object's rim at the background's depth.
    if (is_core := ~dilate_mask(~mask, ESTIMATED_EDGE_WIDTH)).any():
        estimated = np.maximum(estimated, np.log(fill_from_neighbors(view.prior.inverse_depth, is_core)))
    return np.maximum(estimated, (estimated + inflated + np.median((estimated - inflated)[mask])) / 2)


def _compute_contact_weights(mask: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Return [H, W]: how probably each pixel touches static content, per unit of the outline's length."""
    import cv2

    is_outline = mask & cv2.dilate((~mask).view(np.uint8), np.ones((3, 3), np.uint8)).view(bool)
    is_bottom = np.pad(mask[:-1] & ~mask[1:], ((0, 1), (0, 0)))
    return is_bottom + is_outline * np.exp(-np.square(compute_local_contrast(image.astype("f")) / CONTACT_CONTRAST))


class _SurfacePrior:
    """Within a frame: neighboring cells follow the estimated shape, and lie in front of or on the static content."""

    def __init__(
        self,
        grid: CellGrid,
        flows: list[CellFlow],
        views: Sequence[RenderedView],
        backgrounds: list[np.ndarray],
        shapes: list[np.ndarray],
    ) -> None:
        self._nodes, self._weights = np.arange(len(grid)), grid.weights
        self.background, self.shape = np.log(grid.average_all(backgrounds)), grid.average_all(shapes)
        contacts = list(map(_compute_contact_weights, grid.masks, grid.clip.images))
        surfaces = map(np.maximum, (view.inverse_depth for view in views), backgrounds)
        self._contact = np.log(grid.average_all(surfaces, contacts)) + self.shape - grid.average_all(shapes, contacts)
        outline_lengths = grid.average_all(contacts) * CORRELATION_SIDE * math.sqrt(grid.masks[0].size)
        self._contact_weights = CONTACT_WEIGHT * outline_lengths * grid.weights
        stds = [(MEASURED_STD if view.prior.is_measured else ESTIMATED_STD) if view.prior else np.inf for view in views]
        self._prior_std = np.array(stds)[grid.frame_indices]
        pairs = grid.get_pairs(0, 1), grid.get_pairs(1, 0)
        self._neighbors = np.hstack(pairs)
        self._is_vertical = np.arange(self._neighbors.shape[1]) >= pairs[0].shape[1]
        similarity = (1 + _compute_edge_strengths(grid, flows, *self._neighbors)) ** -2
        similarity += np.where(self._is_vertical, *MIN_COUPLINGS[::-1])
        self._coupling = similarity * np.minimum(*grid.coverage[self._neighbors])

    def compute_terms(self, solution: np.ndarray, progress: float) -> Iterator[Term]:
        """The losses become less convex as `progress` rises from 0 to 1."""

        def create_unary(target: np.ndarray, weights: np.ndarray) -> Term:
            return Term(solution - target, self._nodes[None], np.ones(1), weights)

        offsets = np.subtract(*(solution - self.shape)[self._neighbors])
        exponents = 0.5 + 0.5 * progress * ~self._is_vertical
        yield Term(offsets, self._neighbors, DIFFERENCE, self._coupling).apply_loss(SPATIAL_STD, exponents)
        yield create_unary(self.background, self._weights).apply_loss(BACKGROUND_STD, 0)
        yield create_unary(self.shape, self._weights).apply_loss(self._prior_std, 0.5)
        is_behind = solution < self.background
        yield create_unary(self.background, BOUND_WEIGHT * self._weights * is_behind).apply_loss(BOUND_STD, 0.5)
        if progress > 0.5:
            yield create_unary(self._contact, self._contact_weights).apply_loss(CONTACT_STD, 2)


def _compute_edge_strengths(grid: CellGrid, flows: list[CellFlow], first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return [M], above 1 where the cells `first` and `second` [M] differ enough in color or flow to be two objects."""
    colors = np.column_stack(
        [grid.average_all(image[..., channel] for image in grid.clip.images) for channel in range(3)]
    )
    chromas = colors / (colors.sum(1, keepdims=True) + DARK_LEVEL)
    strengths = np.square((chromas[first] - chromas[second]) / CHROMA_EDGE).sum(1)
    for flow in flows:
        # Flow is never confident at an occlusion, so the frame's mean tells an edge from a failure.
        confidence = np.bincount(grid.frame_indices, flow.confidence) / np.bincount(grid.frame_indices).clip(1)
        shifts = grid.clip.cameras[0].fx * confidence[grid.frame_indices, None] * (flow.rays - flow.own_rays)[:, :2]
        strengths += np.square((shifts[first] - shifts[second]) / FLOW_EDGE).sum(1)
    return strengths

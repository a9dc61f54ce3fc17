"""The capture's own depth and disparity maps, in the units and at the resolution of the flow."""

from typing import NamedTuple

import numpy as np

from fourdgs.data import Capture, View
from fourdgs.data.points.depth_maps import (
    FIT_ITERATION_COUNT,
    MAX_RELATIVE_ERROR,
    MIN_REFERENCE_COUNT,
    load_aligned_map,
)
from fourdgs.data.points.stereo import get_stereo_downscale
from fourdgs.geometry.camera import Camera
from fourdgs.optimisation.handheld.flow import get_pixel_centers
from fourdgs.optimisation.handheld.morphology import fill_from_neighbors
from fourdgs.optimisation.space import SceneNormalization

REFERENCE_STRIDE = 6  # pixels
MIN_RELIEF = 0.03  # the relative deviation of the static depth, below which it gives disparity no scale


class DepthPrior(NamedTuple):
    inverse_depth: np.ndarray  # [H, W]
    is_measured: bool  # a depth map; an estimator's disparity has the right shape, but only a rough scale


def load_depth_prior(
    capture: Capture, view: View, camera: Camera, inverse_depth: np.ndarray, is_static: np.ndarray
) -> DepthPrior | None:
    """Align the map of `view`, if any, to `inverse_depth` [H, W] of the normalized `camera` where `is_static`."""
    import cv2

    if not capture.cache.has_depth_or_disparity(view.name):
        return None
    if capture.frame(view).depth is None:
        disparity = capture.cache.read_disparity(view.name, get_stereo_downscale(view.camera))
        assert disparity is not None
        return _align_disparity(cv2.resize(disparity, inverse_depth.shape[::-1]), inverse_depth, is_static)
    space = SceneNormalization.from_capture(capture)
    y, x = (REFERENCE_STRIDE * indices for indices in is_static[::REFERENCE_STRIDE, ::REFERENCE_STRIDE].nonzero())
    reference = camera.unproject(np.column_stack([x, y]) + 0.5, 1 / inverse_depth[y, x].astype(float))
    aligned = load_aligned_map(capture, view, reference * space.scene_scale + space.source.origin)
    if aligned is None or not (aligned.depth > 0).any():
        return None
    depth = cv2.resize(aligned.depth, (camera.width, camera.height), interpolation=cv2.INTER_NEAREST_EXACT)
    values = np.divide(space.scene_scale, depth, out=np.zeros(depth.shape, np.float32), where=depth > 0)
    return DepthPrior(fill_from_neighbors(values, depth > 0), is_measured=True)


def _align_disparity(disparity: np.ndarray, inverse_depth: np.ndarray, is_static: np.ndarray) -> DepthPrior | None:
    """The fit of the scale allows for a tilt, which is not applied: a tilt or a bend would distort the subject."""
    features = np.dstack([inverse_depth, get_pixel_centers(*disparity.shape), np.ones_like(disparity)])
    is_sample = (is_static & (disparity > 0))[::REFERENCE_STRIDE, ::REFERENCE_STRIDE]
    design, values = (
        array[::REFERENCE_STRIDE, ::REFERENCE_STRIDE][is_sample].astype(float) for array in (features, disparity)
    )
    if len(design) < MIN_REFERENCE_COUNT or is_static.all() or design[:, 0].std() < MIN_RELIEF * design[:, 0].mean():
        return None
    weights = np.ones(len(values))
    for _ in range(FIT_ITERATION_COUNT):
        solution = np.linalg.lstsq(design * weights[:, None], values * weights)[0]
        errors = np.abs(design @ solution - values)
        weights = (1 + (errors / (2 * np.median(errors) + 1e-12)) ** 2) ** -0.25
    if solution[0] <= 0 or np.median(errors / design[:, 0]) > MAX_RELATIVE_ERROR * solution[0]:
        return None
    # The shift is that of the static content whose disparity is most like the subject's, to extrapolate the least.
    similar = np.argsort(np.abs(values - np.median(disparity[~is_static])))[
        : max(MIN_REFERENCE_COUNT, len(values) // 30)
    ]
    aligned = disparity / solution[0] + np.median(design[similar, 0] - values[similar] / solution[0])
    return DepthPrior(np.maximum(aligned, 0.5 * inverse_depth).astype(np.float32), is_measured=False)

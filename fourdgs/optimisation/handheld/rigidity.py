"""The inverse depth at which static content best explains each frame."""

import numpy as np

from fourdgs.geometry.camera import Camera
from fourdgs.optimisation.handheld.epipolar import RigidWarp
from fourdgs.optimisation.handheld.flow import FlowClip, is_inside, sample_image
from fourdgs.optimisation.handheld.morphology import fill_from_neighbors
from fourdgs.optimisation.handheld.plane_sweep import compute_features, sweep_planes
from fourdgs.render.conventions import NORMALIZED_CAMERA_DISTANCE

NEIGHBOR_COUNT = 8
NEIGHBOR_PARALLAX = 6  # pixels at the subject distance between consecutive neighbors,
MAX_NEIGHBOR_STRIDE = 3  # if that takes no more than this many frames
MIN_PARALLAX = 1.0  # pixels; with less, all content is put at the subject distance
MIN_INVERSE_DEPTH = 0.02 / NORMALIZED_CAMERA_DISTANCE
PLANE_COUNT_RANGE = (8, 128)
MAX_NEAR_RATIO = 3.0
FREE_SPACE_TOLERANCE, MIN_VIOLATION_PARALLAX = 0.08, 1.5  # relative depth; pixels
VIOLATION_FRACTION = 0.3  # of the neighbors, which may see through a static point


def estimate_static_depth(clip: FlowClip, index: int, masks: list[np.ndarray] | None = None) -> np.ndarray:
    """Return the inverse depth [H, W] of frame `index`. The pixels in the other frames' `masks` are ignored."""
    camera, others = clip.cameras[index], select_neighbors(clip, index)
    parallaxes = [camera.fx * np.linalg.norm(clip.cameras[other].position - camera.position) for other in others]
    if max(parallaxes) / NORMALIZED_CAMERA_DISTANCE < MIN_PARALLAX:
        return np.full((camera.height, camera.width), 1 / NORMALIZED_CAMERA_DISTANCE, np.float16)
    far, near = _estimate_depth_range(clip, index)
    planes = np.linspace(far, near, int(np.clip((near - far) * np.mean(parallaxes) * 1.5, *PLANE_COUNT_RANGE)))
    neighbors = [
        (clip.cameras[other], compute_features(clip.images[other], masks[other] if masks else None)) for other in others
    ]
    return sweep_planes(camera, compute_features(clip.images[index]), neighbors, planes).astype(np.float16)


def fuse_depths(clip: FlowClip, index: int, inverse_depths: list[np.ndarray]) -> np.ndarray:
    """Return the inverse depth [H, W] of frame `index`, or the background's where its neighbors see through that.

    A moving object without texture matches itself at some false depth, and so do the flat regions around it.
    """
    import cv2

    camera, inverse_depth = clip.cameras[index], inverse_depths[index].astype(np.float32)
    candidates, violation_count, is_confirmed = [], 0, np.zeros(inverse_depth.shape, bool)
    for other in select_neighbors(clip, index):
        warp = RigidWarp.from_cameras(camera, clip.cameras[other])
        targets = warp.project(inverse_depth)
        nearest = cv2.dilate(inverse_depths[other].astype(np.float32), np.ones((3, 3), np.uint8))
        observed = sample_image(nearest, targets)
        observed *= warp.compute_depth_ratio(observed)
        candidates.append(np.where(is_inside(targets), observed, np.inf))
        violation_count += is_inside(targets) & is_seen_through(inverse_depth, observed, camera, clip.cameras[other])
        own = sample_image(inverse_depths[other].astype(np.float32), targets) * warp.compute_depth_ratio(inverse_depth)
        is_confirmed |= is_inside(targets) & (np.abs(own - inverse_depth) < FREE_SPACE_TOLERANCE * inverse_depth)
    background = select_quantile(candidates, VIOLATION_FRACTION)
    is_false = violation_count > np.maximum(1, VIOLATION_FRACTION * np.isfinite(candidates).sum(0))
    fused = np.where(is_false, background, inverse_depth)
    # What no neighbor sees, as at the image's border, matches by chance, in patches.
    is_known = is_false | is_confirmed
    is_known &= cv2.blur(is_known.astype(np.float32), (9, 9)) > 0.5
    if is_known.any():
        fused = fill_from_neighbors(fused, is_known)
    return cv2.medianBlur(fused, 5).astype(np.float16)


def select_quantile(samples: list[np.ndarray], fraction: float) -> np.ndarray:
    """Return each pixel's quantile of its finite `samples`, or 0 if there are none."""
    ranked = np.sort(samples, 0)
    ranks = (fraction * np.isfinite(ranked).sum(0, keepdims=True)).astype(int)
    return np.nan_to_num(np.take_along_axis(ranked, ranks, 0)[0], posinf=0)


def is_seen_through(inverse_depth: np.ndarray, observed: np.ndarray, source: Camera, target: Camera) -> np.ndarray:
    """Whether `target`, which has points of `source` at `inverse_depth`, measures a surface clearly behind them."""
    excess, baseline = inverse_depth - observed, float(np.linalg.norm(target.position - source.position))
    return (excess > FREE_SPACE_TOLERANCE * inverse_depth) & (excess * (target.fx * baseline) > MIN_VIOLATION_PARALLAX)


def _get_neighbor_stride(clip: FlowClip, index: int) -> int:
    positions = [camera.position for camera in clip.cameras[max(0, index - 4) : index + 5]]
    step = (
        np.linalg.norm(np.diff(positions, axis=0), axis=1).mean() * clip.cameras[index].fx / NORMALIZED_CAMERA_DISTANCE
    )
    return int(
        np.clip(
            round(NEIGHBOR_PARALLAX / max(step, 1e-3)), 1, max(1, min(MAX_NEIGHBOR_STRIDE, len(clip) // NEIGHBOR_COUNT))
        )
    )


def select_neighbors(clip: FlowClip, index: int) -> list[int]:
    stride = _get_neighbor_stride(clip, index)
    return sorted(range(index % stride, len(clip), stride), key=lambda other: abs(other - index))[
        1 : NEIGHBOR_COUNT + 1
    ]


def _estimate_depth_range(clip: FlowClip, index: int) -> tuple[float, float]:
    """Return the least and the greatest inverse depth to search, from the triangulated flow."""
    products = squares = np.full(clip.images[index].shape[:2], 1e-9, np.float32)
    for direction in (-1, 1):
        for other, targets in clip.track_pixels(index, direction, 2 * _get_neighbor_stride(clip, index)):
            offset, slope = RigidWarp.from_cameras(clip.cameras[index], clip.cameras[other]).linearize(targets)
            products, squares = products - (offset * slope).sum(0), squares + np.square(slope).sum(0)
    far, median, near = np.quantile((products / squares)[::4, ::4], (0.02, 0.5, 0.985)).clip(MIN_INVERSE_DEPTH, 10)
    near = min(near, MAX_NEAR_RATIO * median)  # moving content triangulates anywhere
    return max(MIN_INVERSE_DEPTH, 0.7 * far), 1.35 * near

"""Dense multi-view stereo: a plane sweep, regularized by semi-global matching (Hirschmüller, 2008)."""

import numpy as np

from fourdgs.data.calibration.homography import get_homography
from fourdgs.geometry.camera import Camera

MAX_COST = 28  # of one neighbor, so that an occlusion does not dominate
PRIOR_COST_FACTOR = 1.5  # times the median best cost: that of one more neighbor, and of a depth which none sees
SMALL_STEP_PENALTY, LARGE_STEP_PENALTY = 1.5, 30.0  # in mean costs of a neighbor
EDGE_CONTRAST = 12.0  # of 255; a brightness step of this size halves the large penalty


def compute_features(image: np.ndarray, is_ignored: np.ndarray | None = None) -> np.ndarray:
    """Return RGBA [H, W, 4] with more local contrast in green, since exposure hardly changes that."""
    import cv2

    features = cv2.cvtColor(image, cv2.COLOR_RGB2RGBA)
    green = cv2.extractChannel(image, 1)
    features[..., 1] = cv2.addWeighted(green, 1.6, cv2.GaussianBlur(green, (0, 0), 3), -0.9, 38)
    if is_ignored is not None:
        features[is_ignored, 3] = 0
    return features


def compute_cost(features: np.ndarray, warped: np.ndarray) -> np.ndarray:
    """Return the matching cost [H, W] uint8 of two results of `compute_features`."""
    import cv2

    return cv2.cvtColor(cv2.absdiff(features, warped), cv2.COLOR_RGBA2GRAY)


def sweep_planes(
    camera: Camera, features: np.ndarray, neighbors: list[tuple[Camera, np.ndarray]], inverse_depths: np.ndarray
) -> np.ndarray:
    """Return the inverse depth [H, W]. `inverse_depths` [D] are evenly spaced, and at least 3."""
    import cv2

    size, shape = (camera.width, camera.height), features.shape[:2]
    homographies = [get_homography(camera, other, inverse_depths) for other, _ in neighbors]
    totals = np.zeros((len(inverse_depths), 2, *shape), np.uint8)  # enough for 8 neighbors
    for plane, (sums, counts) in enumerate(totals):
        for matrices, (_, other_features) in zip(homographies, neighbors, strict=True):
            warped = cv2.warpPerspective(
                other_features, matrices[plane], size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            )
            is_visible = (cv2.extractChannel(warped, 3) == 255).view(np.uint8)
            sums += cv2.threshold(compute_cost(features, warped), MAX_COST, 0, cv2.THRESH_TRUNC)[1] * is_visible
            counts += is_visible
    sums, counts = np.moveaxis(totals[..., ::4, ::4], 1, 0)
    best_costs = np.min([cv2.blur(costs, (3, 3)) for costs in np.where(counts, sums / counts.clip(1), MAX_COST)], 0)
    prior_cost = min(MAX_COST, round(PRIOR_COST_FACTOR * float(np.median(best_costs))))
    volume = np.empty((camera.height, len(inverse_depths), camera.width), np.int16)
    for plane, (sums, counts) in enumerate(totals):
        volume[:, plane] = cv2.blur(cv2.divide(sums + prior_cost, counts + 1, scale=len(neighbors)), (3, 3))
    gray = cv2.cvtColor(features, cv2.COLOR_RGBA2GRAY).astype(np.float32)
    total = _aggregate_costs(volume, gray, len(neighbors))
    total += _aggregate_costs(np.ascontiguousarray(volume.T), gray.T, len(neighbors)).T
    best = total.argmin(1).clip(1, len(inverse_depths) - 2)
    before, center, after = (
        np.take_along_axis(total, best[:, None] + step, 1)[:, 0].astype(np.float32) for step in (-1, 0, 1)
    )
    offset = ((before - after) / np.maximum(2 * (before + after - 2 * center), 1)).clip(-1, 1)
    inverse_depth = inverse_depths[0] + (best + offset) * (inverse_depths[1] - inverse_depths[0])
    return cv2.medianBlur(inverse_depth.astype(np.float32), 5)


def _aggregate_costs(volume: np.ndarray, gray: np.ndarray, neighbor_count: int) -> np.ndarray:
    """Return the sum of the path costs in both directions along axis 0 of `volume` [H, D, W]."""
    small_penalty = round(SMALL_STEP_PENALTY * neighbor_count)
    large_penalties = (
        LARGE_STEP_PENALTY * neighbor_count / (1 + np.abs(np.diff(gray, axis=0)) / EDGE_CONTRAST)
    ).astype(np.int16)
    total = np.zeros_like(volume)
    for order in (slice(None), slice(None, None, -1)):
        path = volume[order][0]
        total[order][0] += path
        for costs, penalty, sums in zip(volume[order][1:], large_penalties[order], total[order][1:], strict=True):
            path = path - path.min(0)
            stepped, path = path + small_penalty, np.minimum(path, penalty)
            np.minimum(path[1:], stepped[:-1], out=path[1:])
            np.minimum(path[:-1], stepped[1:], out=path[:-1])
            path += costs
            sums += path
    return total

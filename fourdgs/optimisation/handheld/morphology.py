"""Operations on masks [H, W]. Lengths are fractions of the square root of the image's area."""

import math

import numpy as np

CLOSING_RADIUS = 0.015
MIN_REGION_SIDE = 0.03
MAX_HOLE_SIDE = 0.25


def _create_disk(mask: np.ndarray, radius: float) -> np.ndarray:
    import cv2

    return cv2.getStructuringElement(
        cv2.MORPH_ELLIPSE, (2 * max(radius > 0, round(radius * math.sqrt(mask.size))) + 1,) * 2
    )


def dilate_mask(mask: np.ndarray, radius: float) -> np.ndarray:
    import cv2

    return cv2.dilate(mask.view(np.uint8), _create_disk(mask, radius)).view(bool)


def remove_small_regions(mask: np.ndarray, min_side: float) -> np.ndarray:
    import cv2

    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    return mask & (statistics[:, cv2.CC_STAT_AREA] >= min_side**2 * mask.size)[labels.astype(np.intp)]


def select_regions(mask: np.ndarray, is_seed: np.ndarray, min_fraction: float) -> np.ndarray:
    """Return the connected regions of `mask` of which at least `min_fraction` lies in `is_seed`."""
    import cv2

    labels = cv2.connectedComponents(mask.view(np.uint8))[1].astype(np.intp)
    return mask & (np.bincount(labels.ravel(), is_seed.ravel() - min_fraction) >= 0)[labels]


def close_regions(mask: np.ndarray, radius: float = CLOSING_RADIUS, max_hole_side: float = MAX_HOLE_SIDE) -> np.ndarray:
    """Drop specks, bridge gaps and fill holes: the untextured inside of an object gives no evidence of motion."""
    mask = remove_small_regions(mask, MIN_REGION_SIDE)
    is_outside = dilate_mask(~dilate_mask(mask, radius), radius)
    return ~remove_small_regions(is_outside, max_hole_side)


def fill_from_neighbors(values: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Return float32 `values` [H, W, ...] with the unknown pixels interpolated smoothly, by push-pull."""
    import cv2

    def fill(sums: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if min(weights.shape[:2]) <= 2:
            return np.broadcast_to(sums.sum((0, 1)) / max(weights.sum(), 1e-12), sums.shape).copy()
        coarse = fill(np.atleast_3d(cv2.pyrDown(sums)), cv2.pyrDown(weights)[..., None])
        coarse = np.atleast_3d(cv2.pyrUp(coarse, dstsize=weights.shape[1::-1]))
        missing = np.maximum(0.25 - weights, 0)
        return (sums + missing * coarse) / (weights + missing)

    known = is_known[..., None].astype(np.float32)
    return fill(np.atleast_3d(values) * known, known).reshape(values.shape)

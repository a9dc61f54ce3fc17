"""Binary segmentation of frames: a color model of the whole clip, and a minimum cut along each frame's edges."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

BIN_SIZE = 12  # of 256, in each channel
BIN_COUNT = -(-256 // BIN_SIZE)
TEXTURE_CONTRAST = 28  # of 255
BIN_BLUR = 0.6  # bins
UNIFORM_FRACTION = 0.02  # of each density, so that no color is impossible
MAX_ITERATION_COUNT = 80  # of the cut; labels spread by about a pixel in each
MIN_EDGE_WEIGHT = 0.15
CUT_MARGIN = 12  # pixels around the positive scores, beyond which everything is background


@dataclass(frozen=True)
class ColorModel:
    """Log densities [2 * BIN_COUNT**3] of RGB colors from 0 to 255, in flat and in textured surroundings."""

    static: np.ndarray
    moving: np.ndarray

    @staticmethod
    def from_masks(images: Sequence[np.ndarray], masks: Sequence[np.ndarray]) -> "ColorModel":
        from scipy.ndimage import gaussian_filter

        counts = np.zeros(4 * BIN_COUNT**3)
        for image, is_moving in zip(images, masks, strict=True):
            counts += np.bincount((get_color_bins(image) + 2 * BIN_COUNT**3 * is_moving).ravel(), minlength=counts.size)
        counts = gaussian_filter(counts.reshape(4, *(BIN_COUNT,) * 3), BIN_BLUR, axes=(1, 2, 3)).reshape(2, -1)
        densities = counts / (counts.sum(1, keepdims=True) + 1) / BIN_SIZE**3 + UNIFORM_FRACTION / 256**3
        return ColorModel(*np.log(densities).astype(np.float32))

    def compute_log_ratio(self, image: np.ndarray) -> np.ndarray:
        """Return [H, W], positive where a color is more typical of moving content."""
        return (self.moving - self.static)[get_color_bins(image)]


def get_color_bins(image: np.ndarray) -> np.ndarray:
    import cv2

    gradient = cv2.morphologyEx(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    # The median leaves out a single edge, so that the background beside an outline counts as flat.
    bins, is_textured = (image // BIN_SIZE).astype(np.int32), cv2.medianBlur(gradient, 7) > TEXTURE_CONTRAST
    return bins[..., 0] + BIN_COUNT * (bins[..., 1] + BIN_COUNT * (bins[..., 2] + BIN_COUNT * is_textured))


def compute_minimum_cut(image: np.ndarray, scores: np.ndarray, smoothness: float) -> np.ndarray:
    """Return the mask [H, W] with the greatest sum of `scores`, less `smoothness` for each pixel of its outline.

    The outline is cheaper along the edges of `image`. Solved by Chambolle and Pock's primal-dual method.
    """
    import cv2

    mask = scores > 0
    if not mask.any():
        return mask
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    crop = np.s_[
        max(0, top - CUT_MARGIN) : top + height + CUT_MARGIN, max(0, left - CUT_MARGIN) : left + width + CUT_MARGIN
    ]
    colors, steps = image[crop].astype(np.float32), (scores[crop] / (4 * smoothness)).astype(np.float32)
    contrasts = [np.square(np.diff(colors, axis=axis)).sum(2) for axis in (0, 1)]
    scale = 2 * np.mean([contrast.mean() for contrast in contrasts]) + 1
    limits = [(MIN_EDGE_WEIGHT + (1 - MIN_EDGE_WEIGHT) * np.exp(-contrast / scale)) / 4 for contrast in contrasts]
    bounds = [(-limit, limit) for limit in limits]
    down, right = (np.zeros_like(limit) for limit in limits)
    labels = extrapolated = mask[crop].astype(np.float32)
    for _ in range(min(MAX_ITERATION_COUNT, round(0.41 * mask.size**0.5))):
        for axis, dual in enumerate((down, right)):
            dual += np.diff(extrapolated, axis=axis) / 8
            np.minimum(np.maximum(dual, bounds[axis][0], out=dual), bounds[axis][1], out=dual)
        updated = labels + steps
        updated[:-1] += down
        updated[1:] -= down
        updated[:, :-1] += right
        updated[:, 1:] -= right
        updated.clip(0, 1, out=updated)
        labels, extrapolated = updated, 2 * updated - labels
    mask[crop] = labels > 0.5
    return mask

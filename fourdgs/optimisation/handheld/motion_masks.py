"""The regions of each frame that its static depth does not explain."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from fourdgs.optimisation.handheld.epipolar import RigidWarp
from fourdgs.optimisation.handheld.flow import (
    FlowClip,
    compute_flow,
    compute_length,
    is_inside,
    map_in_threads,
    sample_image,
)
from fourdgs.optimisation.handheld.morphology import close_regions, dilate_mask, remove_small_regions, select_regions
from fourdgs.optimisation.handheld.rigidity import select_neighbors, select_quantile
from fourdgs.optimisation.handheld.segmentation import ColorModel, compute_minimum_cut

BLUR = 0.7  # pixels
ERROR_QUANTILE = 0.4  # over the neighbors: an occlusion spoils some of them, and motion spoils most
FLOW_NEIGHBOR_COUNT = 4
COLOR_NOISE, CONTRAST_TOLERANCE = 6.0, 0.2  # of 255; of the local contrast, for blur and misalignment
MIN_COLOR_ERROR, COLOR_THRESHOLD = 0.3, 3.0  # the least median error; the threshold in median errors
MIN_FLOW_ERROR, FLOW_THRESHOLD = 0.15, 4.0  # the same in pixels
COLOR_WEIGHT, MAX_LOG_RATIO = 0.3, 3.0
ADJACENT_WEIGHT, ROUND_COUNT = 0.5, 3
SMOOTHNESS = 2.0
MIN_SEED_SIDE = 0.04
MIN_SEED_FRACTION = 0.2  # of a region
MASK_MARGIN = 0.015


def compute_local_contrast(image: np.ndarray) -> np.ndarray:
    """Return [H, W]: the range of float32 `image` [H, W, 3] around each pixel."""
    import cv2

    return cv2.blur(average_channels(cv2.morphologyEx(image, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))), (3, 3))


def average_channels(image: np.ndarray) -> np.ndarray:
    import cv2

    return cv2.transform(image, np.full((1, 3), 1 / 3))


def compute_motion_evidence(clip: FlowClip, index: int, inverse_depth: np.ndarray) -> np.ndarray:
    """Return [H, W], above 1 where the neighbors, warped through `inverse_depth`, differ in color and still flow."""
    import cv2

    image = cv2.GaussianBlur(clip.images[index].astype(np.float32), (0, 0), BLUR)
    color_errors, flow_errors = [], []
    for rank, other in enumerate(select_neighbors(clip, index)):
        targets = RigidWarp.from_cameras(clip.cameras[index], clip.cameras[other]).project(inverse_depth.astype("f"))
        warped, is_seen = sample_image(clip.images[other], targets), is_inside(targets)
        blurred = cv2.GaussianBlur(warped.astype(np.float32), (0, 0), BLUR)
        if len(gains := ((image[::4, ::4] + 1) / (blurred[::4, ::4] + 1))[is_seen[::4, ::4]]):
            blurred *= np.median(gains, 0)
        error = cv2.blur(np.sqrt(average_channels(np.square(image - blurred))), (3, 3))
        color_errors.append(np.where(is_seen, error, np.inf))
        if rank < FLOW_NEIGHBOR_COUNT:
            flow = compute_flow(clip.images[index], np.where(is_seen[..., None], warped, clip.images[index]))
            flow_errors.append(np.where(is_seen, compute_length(flow), np.inf))
    color_error = select_quantile(color_errors, ERROR_QUANTILE)
    color_error /= COLOR_NOISE + CONTRAST_TOLERANCE * compute_local_contrast(image)
    color_ratio = _divide_by_median(color_error, MIN_COLOR_ERROR) / COLOR_THRESHOLD
    flow_ratio = _divide_by_median(select_quantile(flow_errors, ERROR_QUANTILE), MIN_FLOW_ERROR) / FLOW_THRESHOLD
    return cv2.GaussianBlur(color_ratio.clip(max=2) * np.sqrt(flow_ratio).clip(0.3, 2), (0, 0), 1.5).astype(np.float16)


def segment_motion(clip: FlowClip, evidences: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return masks with a margin. Color and the adjacent frames complete the parts that give no evidence."""
    masks = [remove_small_regions(evidence > 1, MIN_SEED_SIDE) for evidence in evidences]

    def segment_frame(model: ColorModel, previous: list[np.ndarray], index: int) -> np.ndarray:
        image, evidence, support = clip.images[index], evidences[index], clip.average_adjacent(index, previous)
        scores = evidence.clip(max=2) - 1 + ADJACENT_WEIGHT * (support - 0.25)
        scores += COLOR_WEIGHT * model.compute_log_ratio(image).clip(-2, MAX_LOG_RATIO)
        mask = compute_minimum_cut(image, scores, SMOOTHNESS)
        return select_regions(mask, (support > 0.25) & (evidence > 0.7), MIN_SEED_FRACTION)

    for _ in range(ROUND_COUNT):
        model = ColorModel.from_masks(clip.images, masks)
        masks = map_in_threads(partial(segment_frame, model, masks), range(len(clip)))
    return [dilate_mask(close_regions(mask, MASK_MARGIN, 0.1), MASK_MARGIN) for mask in masks]


def _divide_by_median(errors: np.ndarray, min_median: float) -> np.ndarray:
    return errors / max(min_median, float(np.median(errors[::4, ::4])))

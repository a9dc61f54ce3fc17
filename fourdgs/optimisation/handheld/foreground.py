"""The pixels of each frame that the static Gaussians do not explain."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from fourdgs.data.points.cloud import get_evenly_spaced_indices
from fourdgs.optimisation.handheld.epipolar import RigidWarp
from fourdgs.optimisation.handheld.flow import FlowClip, is_inside, map_in_threads, sample_image
from fourdgs.optimisation.handheld.morphology import close_regions, dilate_mask, remove_small_regions, select_regions
from fourdgs.optimisation.handheld.motion_masks import average_channels, compute_local_contrast
from fourdgs.optimisation.handheld.rendered_view import RenderedView
from fourdgs.optimisation.handheld.segmentation import ColorModel, compute_minimum_cut, get_color_bins

BLUR = 0.5  # pixels
CONTRAST_OFFSET = 25.0  # of 255; the render's error is proportional to its local contrast plus this
MIN_NOISE = 0.05  # that proportion
HOLE_NOISE = 6.0  # of 255, more where the render is interpolated
OUTLIER_PROBABILITIES = 0.01, 0.05  # of a wrong static render, outside and inside the motion masks
LOG_PRIORS = -3.0, -0.5  # of foreground, outside and inside the motion masks
OBSERVER_COUNT, SUFFICIENT_FRACTION = 12, 0.3  # frames; of them, in which a static point was trained
MIN_RADIUS, MIN_CORE_FRACTION = 0.012, 0.03  # a region that is thinner everywhere is probably a static railing
MAX_SCORE = 5.0
ADJACENT_WEIGHT, ROUND_COUNT = 2.0, 3
SMOOTHNESS = 4.0
MIN_SUPPORTED_FRACTION = 0.25  # of a region, which the adjacent frames' foreground must cover
MAX_HOLE_SIDE = 0.02
CHANGE_BLURS = 0.8, 2.0  # pixels: of the difference, which removes aliasing and noise; of its square
CHANGE_THRESHOLD = 7.0  # of 255
CHANGE_TOLERANCES = 0.05, 0.5  # of the local contrast: on a smooth surface, and more in clutter
MAX_DEPTH_STEP = 0.15  # relative, between adjacent pixels
MIN_CHANGE_SIDE, CHANGE_MARGIN = 0.03, 0.004
CORE_DEPTH = 0.04  # of the image's side, inside a motion mask


def discount_unobserved(clip: FlowClip, masks: list[np.ndarray], index: int, view: RenderedView) -> RenderedView:
    """Lower `view.alpha` where `masks` hid the surface in most frames: large Gaussians cover that, in a wrong color."""
    observers, count = get_evenly_spaced_indices(len(clip), OBSERVER_COUNT), np.zeros(view.alpha.shape, np.float32)
    for other in observers:
        targets = RigidWarp.from_cameras(clip.cameras[index], clip.cameras[other]).project(view.inverse_depth)
        count += is_inside(targets) & (sample_image(masks[other].view(np.uint8), targets) == 0)
    weights = np.where(masks[index], np.minimum(1, count / (SUFFICIENT_FRACTION * len(observers))), 1)
    return view._replace(alpha=(view.alpha * weights).astype(np.float16))


def segment_foreground(
    clip: FlowClip, views: Sequence[RenderedView], motion_masks: list[np.ndarray]
) -> list[np.ndarray]:
    """Each pixel is either its static render plus noise, or drawn from the colors of the moving content."""
    log_densities = map_in_threads(_compute_log_density, clip.images, views, motion_masks)
    masks = [
        is_moving & (density < -math.log(256**3)) | ~dilate_mask(~is_moving, CORE_DEPTH) & (view.alpha < 0.5)
        for is_moving, density, view in zip(motion_masks, log_densities, views, strict=True)
    ]

    def segment_frame(model: ColorModel, previous: list[np.ndarray], index: int) -> np.ndarray:
        image, is_moving = clip.images[index], motion_masks[index]
        bins, support = get_color_bins(image), clip.average_adjacent(index, previous)
        outlier_probability = np.maximum(np.where(is_moving, *OUTLIER_PROBABILITIES[::-1]), 1 - views[index].alpha ** 2)
        static = np.logaddexp(log_densities[index], model.static[bins] + np.log(outlier_probability))
        scores = (
            model.moving[bins] - static + np.where(is_moving, *LOG_PRIORS[::-1]) + ADJACENT_WEIGHT * (support - 0.5)
        )
        mask = compute_minimum_cut(image, scores.clip(-MAX_SCORE, MAX_SCORE), SMOOTHNESS)
        mask = select_regions(mask, ~dilate_mask(~mask, MIN_RADIUS), MIN_CORE_FRACTION)
        return select_regions(mask, support > 0.25, MIN_SUPPORTED_FRACTION)

    for round_index in range(ROUND_COUNT):
        model, previous = ColorModel.from_masks(clip.images, masks), masks if round_index else motion_masks
        masks = map_in_threads(partial(segment_frame, model, previous), range(len(clip)))
    return [close_regions(mask, 0, MAX_HOLE_SIDE) for mask in masks]


def segment_changes(image: np.ndarray, view: RenderedView) -> np.ndarray:
    """Return what still differs once the foreground has Gaussians: shadows, and surfaces that move only slightly."""
    import cv2

    squares = average_channels(np.square(cv2.GaussianBlur(image.astype("f") - view.image, (0, 0), CHANGE_BLURS[0])))
    error = np.sqrt(cv2.GaussianBlur(squares, (0, 0), CHANGE_BLURS[1]))
    contrast = cv2.GaussianBlur(compute_local_contrast(view.image.astype("f")), (0, 0), CHANGE_BLURS[1])
    # Among thin structures, the error is the static Gaussians' own, and there is no surface for new ones to lie on.
    depth_steps = cv2.morphologyEx(np.log(view.inverse_depth), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    clutter = cv2.GaussianBlur(depth_steps.clip(max=MAX_DEPTH_STEP), (0, 0), 2 * CHANGE_BLURS[1]) / MAX_DEPTH_STEP
    is_changed = error > CHANGE_THRESHOLD + contrast * (CHANGE_TOLERANCES[0] + CHANGE_TOLERANCES[1] * clutter)
    return dilate_mask(remove_small_regions(is_changed, MIN_CHANGE_SIDE), CHANGE_MARGIN)


def _compute_log_density(image: np.ndarray, view: RenderedView, is_moving: np.ndarray) -> np.ndarray:
    """Return [H, W]: the log density of `image` under exponential noise around the static render."""
    import cv2

    actual, expected = (cv2.GaussianBlur(values.astype(np.float32), (0, 0), BLUR) for values in (image, view.image))
    distance = np.sqrt(3 * average_channels(np.square(actual - expected)))
    scale = CONTRAST_OFFSET + np.minimum(compute_local_contrast(actual), compute_local_contrast(expected))
    samples = (distance / scale)[~is_moving]
    scale *= max(MIN_NOISE, 0.6 * float(np.median(samples)) if len(samples) else 0)
    scale += HOLE_NOISE * (1 - view.alpha)
    return (-distance / scale - np.log(8 * math.pi * scale**3)).astype(np.float16)

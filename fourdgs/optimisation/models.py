"""The default model for a capture, and its budgets of steps and Gaussians."""

import math
from dataclasses import dataclass

import numpy as np

from fourdgs.data import Capture
from fourdgs.errors import InputError
from fourdgs.optimisation.settings import MAX_GAUSSIAN_COUNT, TIME_UNIT_FRAMES, Handheld, Linear, MultiView, Tracked

SIZE_RANGE = (1_000, 40_000)  # beyond these a budget in proportion would be too little to learn, or too long to wait
FRAME_SIZE_RANGE = (2_000, 5_000)  # the same for one timestamp of a rig
STATIC_SIZE_FACTOR = 2  # a clip's frames mostly repeat one another, and a still capture's do not
MIN_WARM_START_VIEW_COUNT = 30  # with fewer, the span that tracks start from is much of the clip, and they mislead
MIN_HANDHELD_VIEW_COUNT = 6
MAX_HANDHELD_STEP = 0.12  # between consecutive views, as a fraction of the subject distance
MIN_POINT_COUNT = 2_000
BUDGET_KEYS = "density", "initial_share", "coarse_share"
STATIC_FRAME_COUNT = 50  # static content takes as many steps and Gaussians as this many frames of dynamic content
HANDHELD_STATIC_FRAME_COUNT, MIN_HANDHELD_STATIC_FRACTION = 30, 0.35
HANDHELD_REDUNDANCY = 0.1  # an exponent of the frame count, since consecutive frames mostly repeat one another


def get_default_model(capture: Capture) -> Linear:
    """A rig sees each instant whole. One camera needs flow or tracks to tie different instants together."""
    if capture.setting.start == capture.setting.end:
        return Linear()
    if capture.is_rig:
        return MultiView()
    return Handheld() if is_handheld_footage(capture) else Tracked()


def is_handheld_footage(capture: Capture) -> bool:
    """Whether optical flow can follow the views, and they have known static surroundings or are too few for tracks."""
    positions = np.array([view.camera.position for view in capture.train])
    if len(positions) < MIN_HANDHELD_VIEW_COUNT or capture.is_segmented:
        return False
    if np.median(np.linalg.norm(np.diff(positions, axis=0), axis=1)) > MAX_HANDHELD_STEP * capture.distance:
        return False
    return capture.points is not None or not capture.has_parallax or len(positions) < MIN_WARM_START_VIEW_COUNT


def count_timestamps(capture: Capture) -> int:
    return len({view.time for view in capture.train})


def get_time_unit(model: Linear, capture: Capture) -> float:
    """The unit of the model's times and temporal learning rates, as a fraction of the clip."""
    return min(1.0, TIME_UNIT_FRAMES / count_timestamps(capture)) if isinstance(model, MultiView) else 1.0


def get_deformation_config(model: Linear, capture: Capture) -> Tracked | None:
    """The settings that tracks are fitted with: the model's own, or those of a linear model's warm start."""
    if capture.setting.start == capture.setting.end:
        return None
    if isinstance(model, Tracked):
        return model
    if isinstance(model, Handheld):
        return None
    if model.guided and model.coarse_until and not capture.is_rig and len(capture.train) >= MIN_WARM_START_VIEW_COUNT:
        # The budgets of tracks differ from the linear model's, so they are changed in proportion.
        scaled = {name: getattr(Tracked, name) * (getattr(model, name) / getattr(Linear, name)) for name in BUDGET_KEYS}
        return Tracked(
            density=scaled["density"],
            initial_share=min(1.0, scaled["initial_share"]),
            coarse_share=min(1.0, scaled["coarse_share"]),
            coarse_until=model.coarse_until,
            max_gaussians=model.max_gaussians,
            initial_points=model.initial_points,
        )
    return None


@dataclass(frozen=True)
class Budget:
    steps: int
    gaussians: int
    coarse_gaussians: int
    initial_points: int
    static_fraction: float = 1.0  # the most of `gaussians` that never fade

    @staticmethod
    def from_capture(model: Linear, capture: Capture) -> "Budget":
        size = math.sqrt(sum(view.camera.width * view.camera.height for view in capture.train))
        if capture.setting.start == capture.setting.end:
            size *= STATIC_SIZE_FACTOR
        size = min(max(size, SIZE_RANGE[0]), SIZE_RANGE[1])
        static_fraction, frame_count = 1.0, count_timestamps(capture)
        if isinstance(model, Handheld):
            static_fraction = max(
                MIN_HANDHELD_STATIC_FRACTION, HANDHELD_STATIC_FRAME_COUNT / (HANDHELD_STATIC_FRAME_COUNT + frame_count)
            )
            size *= frame_count**-HANDHELD_REDUNDANCY
        elif isinstance(model, MultiView) and frame_count > 1:
            frame_size = min(max(size / math.sqrt(frame_count), FRAME_SIZE_RANGE[0]), FRAME_SIZE_RANGE[1])
            static_fraction = STATIC_FRAME_COUNT / (STATIC_FRAME_COUNT + frame_count)
            size = 2 * frame_size / static_fraction
        density = model.density * (model.density_gain if isinstance(model, Handheld) else 1)
        gaussians = model.max_gaussians or math.ceil(density * size * (1 if capture.has_alpha else 2))
        if gaussians > MAX_GAUSSIAN_COUNT:
            raise InputError(
                f"model.density={model.density:g} gives {gaussians:,} Gaussians; the limit is {MAX_GAUSSIAN_COUNT:,}"
            )
        initial_fraction = model.initial_share * (static_fraction if isinstance(model, Handheld) else 1)
        points = model.initial_points or max(MIN_POINT_COUNT, round(initial_fraction * gaussians))
        return Budget(
            max(1, round(model.effort * size / 100)) * 100,
            gaussians,
            int(model.coarse_share * gaussians),
            min(points, gaussians),
            static_fraction,
        )

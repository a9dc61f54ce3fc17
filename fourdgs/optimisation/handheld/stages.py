"""The two stages of `Handheld`: static content on the static pixels, then brief Gaussians for what it leaves."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fourdgs.data import Capture
from fourdgs.data.calibration.refinement import refine_cameras
from fourdgs.errors import InputError
from fourdgs.frame import DeviceFrame, Frame, upload_array
from fourdgs.geometry.camera import Camera
from fourdgs.optimisation.components import Correction
from fourdgs.optimisation.corrections import CameraOptimizer, ColorCorrection
from fourdgs.optimisation.densification import Round
from fourdgs.optimisation.handheld.dynamic_depth import KNOWN_DEPTH_STD, estimate_depth_std, solve_inverse_depths
from fourdgs.optimisation.handheld.dynamic_seeds import create_dynamic_seeds
from fourdgs.optimisation.handheld.flow import FlowClip, map_in_threads
from fourdgs.optimisation.handheld.foreground import discount_unobserved, segment_changes, segment_foreground
from fourdgs.optimisation.handheld.maps import load_depth_prior
from fourdgs.optimisation.handheld.morphology import close_regions, dilate_mask
from fourdgs.optimisation.handheld.motion_masks import compute_motion_evidence, segment_motion
from fourdgs.optimisation.handheld.rendered_view import MIN_ALPHA, RenderedView
from fourdgs.optimisation.handheld.rigidity import estimate_static_depth, fuse_depths
from fourdgs.optimisation.handheld.seeds import create_static_seeds, select_keyframes
from fourdgs.optimisation.models import Budget
from fourdgs.optimisation.residual_seeding import insert_seeds
from fourdgs.optimisation.settings import Handheld
from fourdgs.optimisation.table import Table
from fourdgs.render.base import Renderer
from fourdgs.render.corrections import CORRECTION_SIZE, CORRECTION_SLICES
from fourdgs.scene import Scene
from fourdgs.scene.timing import NEVER_FADES

FOREGROUND_SEED_FRACTION = 0.65  # of the unused budget
STATIC_GROWTH = 1.3  # times their part of the budget, into what the seeds leave
POSE_RATE = 1e-4
MIN_SEED_SPACING = 1.5  # pixels of the training images
CHANGE_DELAY = 0.15  # of the run, in which static Gaussians can still correct their own errors
MASK_REFINEMENT_PROGRESS = 0.5  # of the static stage
REFINED_MASK_MARGIN, MAX_HOLE_SIDE = 0.008, 0.1  # of the image's side
SURFACE_OFFSET = 1.025  # times the static inverse depth, for changes of a static surface


class HandheldStages:
    """All but the refined masks follows from the capture and the seed, so a resumed run computes it again."""

    def __init__(self, capture: Capture, model: Handheld, budget: Budget, seed: int) -> None:
        if capture.is_rig or len({view.time for view in capture.train}) < 2:
            raise InputError("model=handheld needs one camera's video with at least 2 training frames; use model=auto")
        adjusted = _refine_capture(capture)
        self.capture, self._is_adjusted = adjusted or capture, adjusted is not None
        self._model, self._budget, self._seed = model, budget, seed
        self.static_until, self._changes_from = model.static_until, model.static_until + CHANGE_DELAY
        self._view_indices = {view.name: index for index, view in enumerate(capture.train)}
        self._refined_masks: list[np.ndarray] = []

    @cached_property
    def _clip(self) -> FlowClip:
        return FlowClip.from_capture(self.capture)

    @cached_property
    def _inverse_depths(self) -> list[np.ndarray]:
        indices = range(len(self._clip))
        inverse_depths = map_in_threads(partial(self._estimate_depth, self._clip, None), indices)
        return map_in_threads(partial(fuse_depths, self._clip, inverse_depths=inverse_depths), indices)

    @cached_property
    def _motion_masks(self) -> list[np.ndarray]:
        clip = self._clip
        evidences = map_in_threads(partial(compute_motion_evidence, clip), range(len(clip)), self._inverse_depths)
        return segment_motion(clip, evidences)

    @property
    def _masks(self) -> list[np.ndarray]:
        return self._refined_masks or self._motion_masks

    def _estimate_depth(self, clip: FlowClip, masks: list[np.ndarray] | None, index: int) -> np.ndarray:
        view, inverse_depth = self.capture.train[index], estimate_static_depth(clip, index, masks)
        if self.capture.frame(view).depth is None:
            return inverse_depth
        is_triangulated = np.full(inverse_depth.shape, np.ptp(inverse_depth) > 0)  # constant without parallax
        prior = load_depth_prior(self.capture, view, clip.cameras[index], inverse_depth, is_triangulated)
        return inverse_depth if prior is None else prior.inverse_depth.astype(np.float16)

    def create_static_scene(self) -> Scene:
        inverse_depths = {index: self._inverse_depths[index] for index in select_keyframes(self._clip)}
        count, rng = self._budget.initial_points, np.random.default_rng(self._seed)
        return Scene(create_static_seeds(self._clip, inverse_depths, self._motion_masks, count, rng))

    def mask_moving_pixels(self, name: str, frame: Frame | DeviceFrame) -> Frame | DeviceFrame:
        import cv2

        is_moving, size = self._masks[self._view_indices[name]], tuple(frame.rgba.shape[1::-1])
        mask = cv2.resize(is_moving.view(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT) == 0
        if isinstance(frame, Frame):
            return Frame(frame.rgba, mask if frame.mask is None else mask & frame.mask, frame.depth)
        device_mask = upload_array(mask, frame.rgba.device)
        return replace(frame, mask=device_mask if frame.mask is None else device_mask & frame.mask)

    def is_seeding_due(self, progress: float, next_progress: float) -> bool:
        thresholds = MASK_REFINEMENT_PROGRESS * self.static_until, self.static_until, self._changes_from
        return any(progress < threshold <= next_progress for threshold in thresholds)

    def limit_growth(self, round: Round, table: Table) -> Round:
        """Keep the dynamic part of the budget for the seeds, and clear the `table.statistics` that would split those.

        Their children would scatter along the rays, where no other view corrects them.
        """
        if round.end < self.static_until:
            return round
        table.statistics[:, :1].masked_fill_(Scene(table.rows).time_scale_raw < NEVER_FADES, 0)
        limit = round.limit if round.end >= self._changes_from else min(len(table), round.limit)
        return replace(round, limit=limit, static_limit=int(STATIC_GROWTH * self._budget.static_fraction * round.limit))

    def add_seeds(
        self, table: Table, scene: Scene, renderer: Renderer, corrections: Iterable[Tensor | None], progress: float
    ) -> Table:
        """Return `table` with the seeds that are due. `corrections` yields that of each training view."""
        clip = self._correct_clip(list(map(_copy_correction, corrections)))
        views = list(map(partial(RenderedView.from_scene, scene, renderer), clip.cameras, clip.times))
        capacity, rng = max(0, self._budget.gaussians - len(table)), np.random.default_rng(self._seed)
        if progress < self.static_until:
            seeds = self._refine_masks(clip, views, rng)
        elif self._refined_masks or progress < self._changes_from:
            seeds = self._seed_foreground(clip, views, int(FOREGROUND_SEED_FRACTION * capacity), rng)
        else:
            masks = list(map(segment_changes, clip.images, views))
            inverse_depths = [SURFACE_OFFSET * view.inverse_depth for view in views]
            seeds = create_dynamic_seeds(
                clip, masks, inverse_depths, capacity, self._min_spacing, [KNOWN_DEPTH_STD] * len(clip), rng
            )
        return insert_seeds(table, seeds[:capacity], sys.maxsize)

    @property
    def _min_spacing(self) -> float:
        return MIN_SEED_SPACING * self._clip.cameras[0].width / self.capture.train[0].camera.width

    def _refine_masks(self, clip: FlowClip, views: list[RenderedView], rng: np.random.Generator) -> Tensor:
        """The first masks are generous, and hide some static content in every frame. Returns seeds for that."""
        views = map_in_threads(partial(discount_unobserved, clip, self._masks), range(len(clip)), views)
        masks = self._refined_masks = [
            dilate_mask(close_regions(mask, REFINED_MASK_MARGIN, MAX_HOLE_SIDE), REFINED_MASK_MARGIN)
            for mask in segment_foreground(clip, views, self._masks)
        ]
        keyframes = select_keyframes(clip)
        estimates = map_in_threads(partial(self._estimate_depth, clip, masks), keyframes)
        holes = [~mask & (view.alpha < MIN_ALPHA) for mask, view in zip(masks, views, strict=True)]
        inverse_depths = dict(zip(keyframes, estimates, strict=True))
        return create_static_seeds(clip, inverse_depths, masks, self._budget.initial_points, rng, holes)

    def _seed_foreground(
        self, clip: FlowClip, views: list[RenderedView], count: int, rng: np.random.Generator
    ) -> Tensor:
        views = [
            view._replace(prior=load_depth_prior(self.capture, frame, camera, view.inverse_depth, ~is_moving))
            for view, frame, camera, is_moving in zip(views, self.capture.train, clip.cameras, self._masks, strict=True)
        ]
        masks, self._refined_masks = segment_foreground(clip, views, self._masks), []
        clip = clip.focus_flows(masks)
        depth_stds = list(map(partial(estimate_depth_std, clip), range(len(clip)), masks, views))
        return create_dynamic_seeds(
            clip, masks, solve_inverse_depths(clip, masks, views), count, self._min_spacing, depth_stds, rng
        )

    def _correct_clip(self, corrections: list[np.ndarray]) -> FlowClip:
        """Return the clip with its refined poses, and with the scene's exposure."""
        images = [
            (image / (1 + correction[CORRECTION_SLICES["color_gain"]])).clip(0, 255).round().astype(np.uint8)
            for image, correction in zip(self._clip.images, corrections, strict=True)
        ]
        return replace(self._clip, cameras=list(map(_correct_camera, self._clip.cameras, corrections)), images=images)

    def get_state(self) -> Tensor | None:
        """The refined masks [F, H, W], while they are in use."""
        return torch.from_numpy(np.stack(self._refined_masks)) if self._refined_masks else None

    def set_state(self, state: Tensor | None) -> None:
        self._refined_masks = [] if state is None else list(state.cpu().numpy())

    def create_corrections(self) -> dict[str, Correction]:
        """Each frame's exposure, and its pose unless bundle adjustment, which is more precise, has set that."""
        model = self._model
        pose_rate = POSE_RATE * (not self._is_adjusted) if model.pose_rate is None else model.pose_rate
        corrections = {"frame_pose": CameraOptimizer(pose_rate), "frame_color": ColorCorrection(model.exposure_rate)}
        return {name: correction for name, correction in corrections.items() if correction.learning_rate}


def _refine_capture(capture: Capture) -> Capture | None:
    """Return `capture` with bundle-adjusted training cameras, or None if they cannot be adjusted."""
    if not capture.has_parallax:
        return None
    if capture.layout == "videos":  # solved from these frames
        return capture
    images = (capture.frame(view).rgba[..., :3] for view in capture.train)
    cameras = refine_cameras([view.camera for view in capture.train], images, capture.distance)
    if cameras is None:
        return None
    views = [replace(view, camera=camera) for view, camera in zip(capture.train, cameras, strict=True)]
    return replace(capture, train=views)


def _copy_correction(correction: Tensor | None) -> np.ndarray:
    return np.zeros(CORRECTION_SIZE) if correction is None else correction.double().cpu().numpy()


def _correct_camera(camera: Camera, correction: np.ndarray) -> Camera:
    from scipy.spatial.transform import Rotation

    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_rotvec(correction[CORRECTION_SLICES["rotation"]]).apply(camera.rotation)
    pose[:3, 3] = -pose[:3, :3] @ (camera.position + correction[CORRECTION_SLICES["translation"]])
    return replace(camera, world_to_camera=pose)

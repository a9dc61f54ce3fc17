"""The Gaussians as one camera sees them, and a backdrop for the holes that the static ones leave."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from fourdgs.data.framing import project_points
from fourdgs.data.points.cloud import get_evenly_spaced_indices
from fourdgs.geometry.camera import Camera
from fourdgs.geometry.sh_fitting import sample_sphere
from fourdgs.optimisation.backdrop import append_shell, get_shell_radius
from fourdgs.optimisation.handheld.maps import DepthPrior
from fourdgs.optimisation.handheld.morphology import fill_from_neighbors
from fourdgs.render.base import Renderer
from fourdgs.render.conventions import NORMALIZED_CAMERA_DISTANCE
from fourdgs.scene import Scene
from fourdgs.scene.timing import NEVER_FADES

MIN_ALPHA = 0.7
BACKDROP_VIEW_COUNT, BACKDROP_IMAGE_SIDE, BACKDROP_DIRECTION_COUNT = 8, 128, 6000
BACKDROP_ZOOM = 0.5  # of the focal length, so that it extends beyond the frames


class RenderedView(NamedTuple):
    """Color and depth are interpolated where `alpha` is low."""

    image: np.ndarray  # [H, W, 3] uint8
    inverse_depth: np.ndarray  # [H, W]
    alpha: np.ndarray  # [H, W] float16
    prior: DepthPrior | None = None  # the frame's own map, aligned to `inverse_depth`

    @staticmethod
    @torch.no_grad()
    def from_scene(scene: Scene, renderer: Renderer, camera: Camera, time: float) -> "RenderedView":
        color = renderer.render(scene, camera, float(time), (0.0, 0.0, 0.0)).cpu().numpy()
        depth, alpha = (tensor.cpu().numpy() for tensor in renderer.render_depth(scene, camera, float(time)))
        values = np.dstack(
            [color / alpha.clip(1e-3)[..., None], 1 / np.where(depth > 0, depth, NORMALIZED_CAMERA_DISTANCE)]
        )
        if (is_opaque := (alpha > MIN_ALPHA) & (depth > 0)).any():
            values = fill_from_neighbors(values, is_opaque)
        image = (255 * values[..., :3].clip(0, 1)).round().astype(np.uint8)
        return RenderedView(image, values[..., 3].copy(), alpha.astype(np.float16))


def add_hole_backdrop(scene: Scene, renderer: Renderer, cameras: list[Camera]) -> Scene:
    """Cover what the subject hid in every frame, and what lay just outside them. `scene` is normalized, on the CPU."""
    static = scene.select(scene.time_scale_raw[:, 0] >= NEVER_FADES).to(renderer.device)
    radius, directions = get_shell_radius(scene), sample_sphere(BACKDROP_DIRECTION_COUNT)
    sums = np.zeros((len(directions), 4))
    for index in get_evenly_spaced_indices(len(cameras), BACKDROP_VIEW_COUNT):
        camera = cameras[index].downscale(math.sqrt(cameras[index].width * cameras[index].height) / BACKDROP_IMAGE_SIDE)
        camera = replace(camera, fx=BACKDROP_ZOOM * camera.fx, fy=BACKDROP_ZOOM * camera.fy)
        view, (pixels, _, is_visible) = (
            RenderedView.from_scene(static, renderer, camera, 0.5),
            project_points(camera, radius * directions),
        )
        x, y = pixels[is_visible].astype(int).T
        weights = 1.02 - view.alpha[y, x, None].astype(float)  # the views in which it shows decide its color
        sums[is_visible] += weights * np.column_stack([view.image[y, x] / 255, np.ones(len(x))])
    is_kept = sums[:, 3] > 0
    return append_shell(scene, radius, directions, is_kept, sums[is_kept, :3] / sums[is_kept, 3:])

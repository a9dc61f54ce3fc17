"""Gaussians on back-projected pixels."""

import math

import numpy as np
import torch

from fourdgs.data.framing import project_points
from fourdgs.data.points.cloud import get_evenly_spaced_indices
from fourdgs.geometry.camera import Camera
from fourdgs.optimisation.handheld.flow import FlowClip
from fourdgs.optimisation.handheld.rigidity import is_seen_through
from fourdgs.scene import Scene, columns
from fourdgs.scene.timing import NEVER_FADES

KEYFRAME_COUNT = 24
SIZE_FACTOR = 0.6  # a seed's standard deviation, as a fraction of the spacing between seeds
STATIC_OPACITY_RAW = -1.0
MAX_VIOLATION_FRACTION = 0.4  # of the keyframes, which may see through a static point


def sample_grid(mask: np.ndarray, spacing: float, rng: np.random.Generator) -> np.ndarray:
    """Return the coordinates [N, 2] within `mask` of a square grid with a random offset."""
    axes = [np.arange(rng.uniform(0, spacing), side, spacing) for side in mask.shape[::-1]]
    pixels = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
    return pixels[get_values(mask, pixels)]


def get_values(image: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    return image[pixels[:, 1].astype(int), pixels[:, 0].astype(int)]


def create_gaussians(
    camera: Camera, pixels: np.ndarray, depth: np.ndarray, color: np.ndarray, spacing: np.ndarray | float
) -> Scene:
    """Return static, round Gaussians that cover `spacing` pixels each. `color` [N, 3] is from 0 to 255."""
    seeds = Scene(torch.zeros(len(pixels), columns.WIDTH))
    seeds.position.copy_(torch.from_numpy(camera.unproject(pixels, depth)))
    seeds.color.copy_(torch.from_numpy(color / 255).clamp(0, 1))
    seeds.log_scale.copy_(torch.from_numpy(SIZE_FACTOR * spacing * depth / camera.fx).log()[:, None])
    seeds.quaternion[:, 0], seeds.time_center[:], seeds.time_scale_raw[:] = 1, 0.5, NEVER_FADES
    return seeds


def select_keyframes(clip: FlowClip) -> list[int]:
    return get_evenly_spaced_indices(len(clip), KEYFRAME_COUNT)


def create_static_seeds(
    clip: FlowClip,
    inverse_depths: dict[int, np.ndarray],
    masks: list[np.ndarray],
    count: int,
    rng: np.random.Generator,
    regions: list[np.ndarray] | None = None,
) -> torch.Tensor:
    """Return at most `count` rows [N, 64] for the pixels outside `masks`, in the frames that have `inverse_depths`.

    With `regions`, only their part of those rows is returned.
    """
    parts, spacing = [], math.sqrt(len(inverse_depths) * masks[0].size / count)
    for index, inverse_depth in inverse_depths.items():
        camera, is_static = clip.cameras[index], ~masks[index] | all(map(np.all, masks))
        pixels = sample_grid(regions[index] if regions else is_static, spacing, rng)
        color, depth = get_values(clip.images[index], pixels), 1 / get_values(inverse_depth, pixels).astype(float)
        observed, violated = _count_votes(clip, inverse_depths, masks, index, camera.unproject(pixels, depth))
        # The seeds of all the keyframes that see a surface share it.
        seeds = create_gaussians(camera, pixels, depth, color, spacing / np.sqrt(1 + observed))
        parts.append(seeds.rows[violated <= MAX_VIOLATION_FRACTION * observed])
    rows = torch.cat(parts)
    Scene(rows).opacity_raw.fill_(STATIC_OPACITY_RAW)
    return rows[np.sort(rng.permutation(len(rows))[:count])]


def _count_votes(
    clip: FlowClip, inverse_depths: dict[int, np.ndarray], masks: list[np.ndarray], index: int, position: np.ndarray
) -> np.ndarray:
    """Return [2, N]: how many other keyframes see static content at each point, and how many see through it."""
    counts = np.zeros((2, len(position)))
    for other in inverse_depths.keys() - {index}:
        camera = clip.cameras[other]
        pixels, depth, in_view = project_points(camera, position)
        observed, is_moving = (get_values(maps[other], pixels[in_view]) for maps in (inverse_depths, masks))
        is_violated = is_seen_through(1 / depth[in_view], observed, clip.cameras[index], camera)
        counts[:, in_view] += np.stack([~is_moving, ~is_moving & is_violated])
    return counts

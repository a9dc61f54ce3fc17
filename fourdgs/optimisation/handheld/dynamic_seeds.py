"""Brief Gaussians on each frame's moving pixels, with the velocity of their flow."""

import math

import numpy as np
import torch

from fourdgs.optimisation.handheld.epipolar import RigidWarp
from fourdgs.optimisation.handheld.flow import FlowClip, get_pixel_centers
from fourdgs.optimisation.handheld.morphology import fill_from_neighbors
from fourdgs.optimisation.handheld.seeds import create_gaussians, get_values, sample_grid
from fourdgs.scene import Scene

OPACITY_RAW = 1.0
MIN_CONFIDENCE = 0.3  # flow with less is replaced by its neighbors'
PATH_TOLERANCE = 0.003  # of the image's side: how far a straight path may stray within one temporal deviation
BEND_BLUR = 0.03  # of the image's side
MARGIN_FACTOR = 2.0  # opacity falls to 88% over the margin
LIFETIME_RANGE = (0.4, 2.5)  # temporal deviation, in intervals to the farther adjacent frame
SHARING_LIFETIME = 0.8  # content with a longer one is seeded in proportionally fewer of its frames


def create_dynamic_seeds(
    clip: FlowClip,
    masks: list[np.ndarray],
    inverse_depths: list[np.ndarray],
    count: int,
    min_spacing: float,
    depth_stds: list[float],
    rng: np.random.Generator,
) -> torch.Tensor:
    """Return about `count` rows [N, 64] at most. `min_spacing` is in the clip's pixels; `depth_stds` are relative."""
    lifetimes = [_estimate_lifetime(clip, index, mask, inverse_depths[index]) for index, mask in enumerate(masks)]
    area = sum(
        np.minimum(1, SHARING_LIFETIME / lifetime[mask]).sum(dtype=float)
        for lifetime, mask in zip(lifetimes, masks, strict=True)
    )
    spacing, parts = max(min_spacing, math.sqrt(1.02 * area / max(1, count))), []
    for index, (camera, mask) in enumerate(zip(clip.cameras, masks, strict=True)):
        pixels = sample_grid(mask, spacing, rng)
        pixels = pixels[rng.random(len(pixels)) * get_values(lifetimes[index], pixels) < SHARING_LIFETIME]
        depth = 1 / get_values(inverse_depths[index], pixels).astype(float)
        seeds = create_gaussians(camera, pixels, depth, get_values(clip.images[index], pixels), spacing)
        _stretch_along_rays(seeds, camera.position, depth_stds[index])
        velocities, intervals = _compute_velocities(clip, index, mask, inverse_depths[index], pixels)
        if len(intervals):
            seeds.velocity.copy_(torch.from_numpy(np.average(velocities, 0, 1 / intervals)))
            # The clip may begin or end with held-out frames, which the nearest training frame must cover.
            margin = {0: clip.times[0], len(clip) - 1: 1 - clip.times[-1]}.get(index, 0.0)
            time_scale = np.maximum(intervals.max() * get_values(lifetimes[index], pixels), MARGIN_FACTOR * margin)
            seeds.time_scale_raw.copy_(torch.from_numpy(np.log(time_scale))[:, None])
            seeds.time_center.fill_(clip.times[index])
        seeds.opacity_raw.fill_(OPACITY_RAW)
        parts.append(seeds.rows)
    return torch.cat(parts)


def _stretch_along_rays(seeds: Scene, origin: np.ndarray, depth_std: float) -> None:
    """In place. Their depth is uncertain: stretched, they are as sharp from `origin`, and leave no cracks elsewhere."""
    rays = seeds.position - seeds.position.new_tensor(origin)
    x, y, z = (rays * torch.where(rays[:, 2:] < 0, -1, 1)).unbind(1)
    rotations = torch.stack([rays.norm(dim=1) + z, -y, x, torch.zeros_like(z)], 1)  # from the z axis to the ray
    seeds.quaternion.copy_(torch.nn.functional.normalize(rotations))
    seeds.log_scale[:, 2] = torch.maximum(seeds.log_scale[:, 2], (depth_std * rays.norm(dim=1)).log())


def _estimate_lifetime(clip: FlowClip, index: int, mask: np.ndarray, inverse_depth: np.ndarray) -> np.ndarray:
    """Return [H, W]: the temporal deviation within which each pixel's path is straight, in frame intervals."""
    import cv2

    camera, pixels = clip.cameras[index], get_pixel_centers(*mask.shape)[mask]
    velocities, intervals = _compute_velocities(clip, index, mask, inverse_depth, pixels)
    if len(intervals) < 2:
        return np.full(mask.shape, LIFETIME_RANGE[0], np.float16)
    # A parabola's distance from its tangent after one interval, as a fraction of the image's side.
    bend, side = np.zeros(mask.shape, np.float32), math.sqrt(mask.size)
    bend[mask] = np.linalg.norm((velocities[1] - velocities[0]) @ camera.rotation[:2].T, axis=1) * inverse_depth[mask]
    bend *= intervals.max() ** 2 / intervals.sum() * camera.fx / side
    sums, weights = (cv2.GaussianBlur(values, (0, 0), BEND_BLUR * side) for values in (bend, mask.astype("f")))
    return np.sqrt(PATH_TOLERANCE * weights / (sums + 1e-9)).clip(*LIFETIME_RANGE).astype(np.float16)


def _compute_velocities(
    clip: FlowClip, index: int, mask: np.ndarray, inverse_depth: np.ndarray, pixels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the velocities [K, N, 3] of `pixels` [N, 2] toward the K adjacent frames, and those intervals [K]."""
    others = [other for other in clip.get_adjacent_indices(index) if clip.times[other] != clip.times[index]]
    if not len(pixels) or not others:
        return np.empty((0, len(pixels), 3)), np.empty(0)
    inverse_depth, intervals = inverse_depth.astype(np.float32), clip.times[others] - clip.times[index]
    ends = np.stack([_follow_flow(clip, index, other, mask, inverse_depth, pixels) for other in others])
    starts = clip.cameras[index].unproject(pixels, 1 / get_values(inverse_depth, pixels))
    return (ends - starts) / intervals[:, None, None], np.abs(intervals)


def _follow_flow(
    clip: FlowClip, index: int, other: int, mask: np.ndarray, inverse_depth: np.ndarray, pixels: np.ndarray
) -> np.ndarray:
    """Return the positions [N, 3] in frame `other` of `pixels` [N, 2], which move parallel to its image plane."""
    is_reliable, flow = mask & (clip.compute_confidence(index, other) > MIN_CONFIDENCE), clip.flows[index, other]
    flow = fill_from_neighbors(flow.astype(np.float32), is_reliable) if is_reliable.any() else flow
    ratio = RigidWarp.from_cameras(clip.cameras[index], clip.cameras[other]).compute_depth_ratio(inverse_depth)
    return clip.cameras[other].unproject(pixels + get_values(flow, pixels), get_values(ratio / inverse_depth, pixels))

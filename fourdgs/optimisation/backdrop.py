"""A coarse shell behind an opaque scene, so that a view just past the cameras' coverage shows no hole."""

import math
from dataclasses import replace

import numpy as np
import torch

from fourdgs.data.framing import project_points
from fourdgs.data.points.changes import ChangeDetector
from fourdgs.geometry.sh_fitting import sample_sphere
from fourdgs.optimisation.space import SceneNormalization
from fourdgs.render.conventions import NORMALIZED_CAMERA_DISTANCE
from fourdgs.scene import Scene, build

DIRECTION_COUNT = 800
MAX_GAP_DEGREES = 30  # from the nearest direction that a camera saw
NEIGHBOR_COUNT = 12
RADIUS_QUANTILE, RADIUS_FACTOR = 0.995, 1.3
THUMBNAIL_WIDTH = 24


def add_backdrop(scene: Scene, detector: ChangeDetector) -> Scene:
    """`scene` is in normalized space, on the CPU."""
    import cv2
    from scipy.spatial import KDTree

    radius = get_shell_radius(scene)
    directions, sums = sample_sphere(DIRECTION_COUNT), np.zeros((DIRECTION_COUNT, 4))
    space = SceneNormalization.from_capture(detector.capture)
    for camera, frame in map(detector.get_background, detector.camera_views):
        camera = space.camera(camera.downscale(max(1, camera.width / THUMBNAIL_WIDTH)))
        pixels, _, visible = project_points(camera, radius * directions)
        x, y = pixels[visible].astype(int).T
        sums[visible] += cv2.resize(frame.rgba, (camera.width, camera.height), interpolation=cv2.INTER_AREA)[y, x]
    is_seen = sums[:, 3] > 0
    if is_seen.sum() < NEIGHBOR_COUNT:
        return scene
    gaps, neighbors = KDTree(directions[is_seen]).query(directions, NEIGHBOR_COUNT)
    is_kept = gaps[:, 0] < math.radians(MAX_GAP_DEGREES)
    color = np.median((sums[is_seen, :3] / sums[is_seen, 3:])[neighbors[is_kept]], 1)
    return append_shell(scene, radius, directions, is_kept, color)


def get_shell_radius(scene: Scene) -> float:
    distance = np.quantile(scene.position.norm(dim=1).numpy(), RADIUS_QUANTILE)
    return RADIUS_FACTOR * max(float(distance), 1.5 * NORMALIZED_CAMERA_DISTANCE)


def append_shell(scene: Scene, radius: float, directions: np.ndarray, is_kept: np.ndarray, color: np.ndarray) -> Scene:
    """Add a Gaussian of `color` [M, 3] for each kept one of `directions` [N, 3], which cover the sphere evenly."""
    position = torch.from_numpy(radius * directions[is_kept])
    backdrop = build.from_points(position, torch.from_numpy(color), time_scale=math.inf, opacity=0.99)
    backdrop.log_scale.fill_(math.log(0.9 * radius * math.sqrt(4 * math.pi / len(directions))))
    return replace(scene, rows=torch.cat([scene.rows, backdrop.rows]))

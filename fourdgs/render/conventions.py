"""Numbers that every back end shares with gsplat, so that a scene looks the same on all of them."""

import math

from fourdgs.geometry.camera import Camera
from fourdgs.scene.scene import Setting

EPS2D = 0.3  # pixels squared, added to each projected covariance
MAX_ALPHA = 0.999
NEAR = 0.01  # Gaussians nearer than this depth are not drawn, in a scene seen from NORMALIZED_CAMERA_DISTANCE
NORMALIZED_CAMERA_DISTANCE = 4.0
# The projection is linearised no further outside the image than this fraction of the half field of view.
FOV_MARGIN = 0.3


def get_half_side(camera: Camera) -> float:
    """In pixels. The gradient on a Gaussian's 2D center is scaled by this, so that it suits any image size."""
    return math.sqrt(camera.width * camera.height) / 2


def get_near_plane(setting: Setting) -> float:
    """In the scene's own units, so that a world in kilometres is not culled whole."""
    if setting.near_distance is not None:
        return setting.near_distance
    distance = math.dist(*setting.viewpoint[:2]) if setting.viewpoint else 0
    return NEAR * (distance / NORMALIZED_CAMERA_DISTANCE or 1)

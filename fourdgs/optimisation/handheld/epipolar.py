"""The flow of static content between two cameras, as a function of inverse depth."""

from typing import NamedTuple

import numpy as np

from fourdgs.data.calibration.homography import get_infinite_homography
from fourdgs.geometry.camera import Camera
from fourdgs.optimisation.handheld.flow import get_pixel_centers


class RigidWarp(NamedTuple):
    """A pixel maps to `at_infinity + inverse_depth * epipole`, in homogeneous coordinates."""

    at_infinity: np.ndarray  # [3, H, W]
    epipole: np.ndarray  # [3]

    @staticmethod
    def from_cameras(source: Camera, target: Camera) -> "RigidWarp":
        homography, epipole = (values.astype(np.float32) for values in get_infinite_homography(source, target))
        centers = get_pixel_centers(source.height, source.width)
        x, y = centers[:1, :, 0], centers[:, :1, 1]
        at_infinity = np.stack([row[0] * x + (row[1] * y + row[2]) for row in homography])
        return RigidWarp(at_infinity, epipole)

    def compute_depth_ratio(self, inverse_depth: np.ndarray | float) -> np.ndarray:
        """Return [H, W]: the depth in the target camera over the depth in the source camera."""
        return np.maximum(self.at_infinity[2] + inverse_depth * self.epipole[2], 1e-3)

    def project(self, inverse_depth: np.ndarray | float) -> np.ndarray:
        """Return pixel coordinates [H, W, 2] in the target camera."""
        ratio = self.compute_depth_ratio(inverse_depth)
        return np.dstack([(self.at_infinity[axis] + inverse_depth * self.epipole[axis]) / ratio for axis in (0, 1)])

    def linearize(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `offset` and `slope` [2, H, W]: `offset + inverse_depth * slope` is the pixel error to `targets`."""
        targets = np.ascontiguousarray(targets.transpose(2, 0, 1))
        return self.at_infinity[:2] - targets * self.at_infinity[2], self.epipole[
            :2, None, None
        ] - targets * self.epipole[2]

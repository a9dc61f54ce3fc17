"""The state of structure from motion: cameras, feature tracks and their 3D points. Pixel centers are at +0.5."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fourdgs.geometry.camera import Camera

LENS_PARAMETER_COUNT = 5
UNDISTORTION_ITERATION_COUNT = 20
MIN_DISTORTION = 1.0  # pixels; the other parameters absorb most of a smaller one
OUTLIER_REMOVAL_COUNT = 3  # observations that triangulation may remove from one track


@dataclass(frozen=True, eq=False)
class Cameras:
    """Cameras with COLMAP's RADIAL model. Lengths in `lenses` are fractions of the image's longer side."""

    sizes: np.ndarray  # [C, 2] width and height
    lenses: np.ndarray  # [C, 5] log focal length, principal point from the image's center, k1, k2
    poses: np.ndarray  # [C, 3, 4] world to camera; NaN if not registered

    @staticmethod
    def create_unregistered(sizes: np.ndarray, relative_focal_length: float) -> "Cameras":
        lenses = np.zeros((len(sizes), LENS_PARAMETER_COUNT))
        lenses[:, 0] = np.log(relative_focal_length)
        return Cameras(sizes, lenses, np.full((len(sizes), 3, 4), np.nan))

    @staticmethod
    def from_pinhole_cameras(cameras: list[Camera]) -> "Cameras":
        """`cameras` must have square pixels."""
        sizes = np.array([(camera.width, camera.height) for camera in cameras])
        lenses = np.array([(camera.fx, camera.cx, camera.cy, 0, 0) for camera in cameras], float)
        lenses[:, 1:3] -= sizes / 2
        lenses /= sizes.max(1, keepdims=True)
        lenses[:, 0] = np.log(lenses[:, 0])
        return Cameras(sizes, lenses, np.array([camera.world_to_camera[:3] for camera in cameras]))

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def is_registered(self) -> np.ndarray:
        return np.isfinite(self.poses[:, 0, 0])

    @cached_property
    def registered_indices(self) -> list[int]:
        return np.flatnonzero(self.is_registered).tolist()

    @cached_property
    def focal_lengths(self) -> np.ndarray:
        return np.exp(self.lenses[:, 0]) * self.sizes.max(1)

    @cached_property
    def principal_points(self) -> np.ndarray:
        return self.sizes / 2 + self.lenses[:, 1:3] * self.sizes.max(1, keepdims=True)

    @cached_property
    def positions(self) -> np.ndarray:
        return -np.einsum("cji,cj->ci", self.poses[:, :, :3], self.poses[:, :, 3])

    def with_camera(
        self, index: int | np.ndarray, pose: np.ndarray | float, lens: np.ndarray | None = None
    ) -> "Cameras":
        """Return a copy with another pose, and optionally another lens, at `index`. A NaN pose unregisters it."""
        poses, lenses = self.poses.copy(), self.lenses.copy()
        poses[index] = pose
        if lens is not None:
            lenses[index] = lens
        return replace(self, poses=poses, lenses=lenses)

    def has_distortion(self) -> bool:
        """Whether the typical lens displaces some pixel by enough to be worth the blur of resampling."""
        radii = np.linalg.norm(self.sizes / 2, axis=1)[:, None] * np.linspace(0, 0.9, 10)
        squared_radii = np.square(radii / self.focal_lengths[:, None])
        displacements = radii * squared_radii * (self.lenses[:, 3:4] + squared_radii * self.lenses[:, 4:])
        return bool(np.median(np.abs(displacements[self.is_registered]).max(1)) > MIN_DISTORTION)

    def remove_distortion(self) -> "Cameras":
        return replace(self, lenses=self.lenses * (1, 1, 1, 0, 0))

    def get_pinhole_camera(self, index: int) -> Camera:
        focal_length, (cx, cy) = float(self.focal_lengths[index]), self.principal_points[index].tolist()
        pose = np.vstack([self.poses[index], (0, 0, 0, 1)])
        return Camera(pose, focal_length, focal_length, cx, cy, *self.sizes[index].tolist())

    def transform_points(self, indices: int | np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return world `points` [M, 3] in the coordinates of the cameras `indices` ([M], or one for all)."""
        poses = self.poses[indices]
        if poses.ndim == 2:
            return points @ poses[:, :3].T + poses[:, 3]
        return np.einsum("mij,mj->mi", poses[..., :3], points) + poses[..., 3]

    def project_points(self, indices: int | np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return the pixels [M, 2] of world `points` [M, 3]; NaN for those behind their camera."""
        local = self.transform_points(indices, points)
        return self.apply_lenses(indices, local[:, :2] / np.where(local[:, 2:] > 1e-9, local[:, 2:], np.nan))

    def apply_lenses(self, indices: int | np.ndarray, plane: np.ndarray) -> np.ndarray:
        """Return the pixels [M, 2] of the coordinates `plane` [M, 2] on the plane z = 1."""
        scales = self.compute_radial_factors(indices, plane) * self.focal_lengths[indices]
        return plane * scales[:, None] + self.principal_points[indices]

    def compute_radial_factors(self, indices: int | np.ndarray, plane: np.ndarray) -> np.ndarray:
        squared_radii = np.einsum("mi,mi->m", plane, plane)
        return 1 + squared_radii * (self.lenses[indices, 3] + squared_radii * self.lenses[indices, 4])

    def normalize_pixels(self, indices: int | np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """Return the undistorted coordinates [M, 2] of `pixels` [M, 2] on the plane z = 1."""
        distorted = (pixels - self.principal_points[indices]) / self.focal_lengths[indices, None]
        k1, k2 = self.lenses[indices, 3], self.lenses[indices, 4]
        distorted_squared_radii, factors = np.einsum("mi,mi->m", distorted, distorted), np.ones(len(pixels))
        for _ in range(UNDISTORTION_ITERATION_COUNT):
            squared_radii = distorted_squared_radii / np.square(factors)
            factors, previous = (1 + squared_radii * (k1 + squared_radii * k2)).clip(0.3, 3), factors
            if not (np.abs(factors - previous) > 1e-6).any():
                break
        return distorted / factors[:, None]

    def compute_rays(self, indices: int | np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """Return the world directions [M, 3] of `pixels` [M, 2], scaled to depth 1."""
        local = np.column_stack([self.normalize_pixels(indices, pixels), np.ones(len(pixels))])
        rotations = self.poses[indices, :, :3]
        return local @ rotations if rotations.ndim == 2 else np.einsum("mji,mj->mi", rotations, local)


@dataclass(frozen=True, eq=False)
class Tracks:
    """Observations of points, sorted by point. A camera observes a point at most once."""

    point_indices: np.ndarray  # [M]
    camera_indices: np.ndarray  # [M]
    pixels: np.ndarray  # [M, 2]
    point_count: int

    @staticmethod
    def from_observations(point_ids: np.ndarray, camera_indices: np.ndarray, pixels: np.ndarray) -> "Tracks":
        unique_ids, point_indices = np.unique(point_ids, return_inverse=True)
        order = np.argsort(point_indices, kind="stable")
        return Tracks(point_indices[order], camera_indices[order], pixels[order].astype(np.float64), len(unique_ids))

    def __len__(self) -> int:
        return len(self.point_indices)

    def select(self, mask: np.ndarray) -> "Tracks":
        """Return the observations in `mask` [M]. Points keep their indices."""
        return Tracks(self.point_indices[mask], self.camera_indices[mask], self.pixels[mask], self.point_count)

    def extract_points(self, point_indices: np.ndarray) -> "Tracks":
        """Return the tracks of `point_indices`, renumbered from 0."""
        tracks = self.select(np.isin(self.point_indices, point_indices))
        return Tracks.from_observations(tracks.point_indices, tracks.camera_indices, tracks.pixels)

    def concatenate(self, other: "Tracks") -> "Tracks":
        return Tracks(
            np.concatenate([self.point_indices, other.point_indices + self.point_count]),
            np.concatenate([self.camera_indices, other.camera_indices]),
            np.concatenate([self.pixels, other.pixels]),
            self.point_count + other.point_count,
        )

    def count_observations(self) -> np.ndarray:
        return np.bincount(self.point_indices, minlength=self.point_count)

    def average_by_point(self, values: np.ndarray) -> np.ndarray:
        """Average `values` [M, D] over each point's observations; 0 for a point without any."""
        return self.sum_by_point(values) / self.count_observations().clip(1)[:, None]

    def sum_by_point(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` [M, ...] over each point's observations."""
        sums = np.zeros((self.point_count, *values.shape[1:]))
        starts = np.flatnonzero(np.diff(self.point_indices, prepend=-1))
        sums[self.point_indices[starts]] = np.add.reduceat(values, starts)
        return sums


@dataclass(frozen=True, eq=False)
class Reconstruction:
    cameras: Cameras
    tracks: Tracks  # only the inlier observations of triangulated points by registered cameras
    points: np.ndarray  # [P, 3]; NaN if not triangulated

    def compute_depths(self) -> np.ndarray:
        """Return the depth [M] of each observation."""
        return self.cameras.transform_points(self.tracks.camera_indices, self.points[self.tracks.point_indices])[:, 2]

    def compute_errors(self) -> np.ndarray:
        """Return the reprojection errors [M] in pixels; infinite where there is no projection."""
        tracks = self.tracks
        pixels = self.cameras.project_points(tracks.camera_indices, self.points[tracks.point_indices])
        return np.nan_to_num(np.linalg.norm(pixels - tracks.pixels, axis=1), nan=np.inf, posinf=np.inf)

    def select_points(self, mask: np.ndarray) -> "Reconstruction":
        """Return the reconstruction of the points in `mask` [P]. Points keep their indices."""
        tracks = self.tracks.select(mask[self.tracks.point_indices])
        return Reconstruction(self.cameras, tracks, np.where(mask[:, None], self.points, np.nan))

    def count_camera_observations(self) -> np.ndarray:
        return np.bincount(self.tracks.camera_indices, minlength=len(self.cameras))


def triangulate_tracks(cameras: Cameras, tracks: Tracks, max_error: float, min_angle_degrees: float) -> Reconstruction:
    """Intersect each track's rays, and remove observations with an error above `max_error` pixels, worst first."""
    tracks = tracks.select(cameras.is_registered[tracks.camera_indices])
    rays = cameras.compute_rays(tracks.camera_indices, tracks.pixels)
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    projectors = np.eye(3) - rays[:, :, None] * rays[:, None]
    targets = np.einsum("mij,mj->mi", projectors, cameras.positions[tracks.camera_indices])
    weights = np.ones(len(tracks))
    for removal_count in range(OUTLIER_REMOVAL_COUNT + 1):
        matrices = tracks.sum_by_point(projectors * weights[:, None, None]) + 1e-12 * np.eye(3)
        points = np.linalg.solve(matrices, tracks.sum_by_point(targets * weights[:, None])[..., None])[..., 0]
        errors = np.where(weights > 0, Reconstruction(cameras, tracks, points).compute_errors(), 0)
        worst_errors = np.zeros(tracks.point_count)
        np.maximum.at(worst_errors, tracks.point_indices, errors)
        is_worst = (errors == worst_errors[tracks.point_indices]) | (removal_count == OUTLIER_REMOVAL_COUNT)
        weights[is_worst & (errors > max_error)] = 0
    tracks, rays = tracks.select(weights > 0), rays[weights > 0]
    lengths = tracks.count_observations()
    # The mean of two unit rays has the length cos(angle / 2).
    mean_ray_lengths = np.linalg.norm(tracks.average_by_point(rays), axis=1)
    is_valid = (lengths >= 2) & (mean_ray_lengths <= np.cos(np.radians(min_angle_degrees) / 2))
    return Reconstruction(cameras, tracks, points).select_points(is_valid)

"""Bundle adjustment: Levenberg-Marquardt with the Schur complement, a Cauchy loss, and priors on the lenses.

COLMAP's has no priors. Without them, the principal points and distortion of sparsely matched cameras diverge.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from fourdgs.data.calibration.reconstruction import LENS_PARAMETER_COUNT, Cameras, Reconstruction, Tracks

POSE_PARAMETER_COUNT = 6
BLOCK_SIZE = POSE_PARAMETER_COUNT + LENS_PARAMETER_COUNT
POINT_CHUNK_SIZE = 256  # neighboring points share cameras, so a chunk's part of the Schur complement is dense
INITIAL_DAMPING = 1e-5
MIN_DAMPING = 1e-9  # also fixes the gauge
MIN_RELATIVE_DECREASE = 3e-4
LensVector = tuple[float, float, float, float, float]


@dataclass(frozen=True)
class LensPrior:
    """Standard deviations of `Cameras.lenses`. A parameter whose `mean_deviation` is 0 is fixed."""

    mean_deviation: LensVector  # of the mean lens from `expected_lens`
    camera_deviation: LensVector = (0, 0, 0, 0, 0)  # of a lens from the mean lens; 0: the cameras share the parameter
    expected_lens: LensVector = (-0.15, 0, 0, 0, 0)  # a field of view of 60 degrees along the longer side
    is_anchored: bool = False  # the first camera's lens is fixed

    def fix_distortion(self) -> "LensPrior":
        return replace(self, mean_deviation=(*self.mean_deviation[:3], 0, 0))


def adjust_bundle(
    reconstruction: Reconstruction,
    prior: LensPrior,
    noise: float,
    iteration_count: int,
    has_translation: bool = True,
) -> Reconstruction:
    """Minimize the reprojection error. `noise` is the scale of the Cauchy loss in pixels, and weighs the prior.

    Points move in inverse depth, and may pass through infinity: with little parallax, they would otherwise stop in a
    solution with reversed depths. Those that end behind a camera are removed.
    """
    from scipy.linalg import LinAlgError

    if not len(reconstruction.tracks):
        return reconstruction
    problem = _Problem(reconstruction, prior, noise, has_translation)
    cost, damping = problem.compute_cost(reconstruction), INITIAL_DAMPING
    for _ in range(iteration_count):
        try:
            candidate = problem.compute_step(reconstruction, damping)
            decrease = cost - problem.compute_cost(candidate)
        except LinAlgError:
            decrease = -np.inf
        if not decrease > 0:
            damping *= 30
            continue
        reconstruction, cost, damping = candidate, cost - decrease, max(damping / 10, MIN_DAMPING)
        if decrease < MIN_RELATIVE_DECREASE * cost:
            break
    # Negating the points and the translations changes no projection.
    if np.median(reconstruction.compute_depths()) < 0:
        cameras = replace(reconstruction.cameras, poses=reconstruction.cameras.poses * (1, 1, 1, -1))
        reconstruction = Reconstruction(cameras, reconstruction.tracks, -reconstruction.points)
    return reconstruction.select_points(
        reconstruction.tracks.sum_by_point(1.0 * (reconstruction.compute_depths() <= 0)) == 0
    )


def adjust_poses(reconstruction: Reconstruction, noises: tuple[float, ...], has_translation: bool) -> Reconstruction:
    """Fit each pose alone to the fixed points, with one Gauss-Newton step for each Cauchy scale in `noises`."""
    cameras, tracks, count = reconstruction.cameras, reconstruction.tracks, 6 if has_translation else 3
    indices, groups = _group_observations(tracks)
    for noise in noises:
        steps = np.zeros((len(indices), BLOCK_SIZE))
        for step, group in zip(steps, groups, strict=True):
            points = reconstruction.points[tracks.point_indices[group]]
            residuals, by_camera, _ = _linearize(cameras, tracks.select(group), points, noise)
            step[:count] = np.linalg.lstsq(by_camera[..., :count].reshape(-1, count), residuals.ravel())[0]
        cameras = update_cameras(cameras, indices, steps)
    return replace(reconstruction, cameras=cameras)


def compute_jacobians(cameras: Cameras, indices: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the derivatives of the pixels by the camera [M, 2, `BLOCK_SIZE`] and by the point [M, 2, 3].

    A camera's parameters are a rotation vector and a translation, both applied after its pose, and its lens.
    """
    local = cameras.transform_points(indices, points)
    plane = local[:, :2] / local[:, 2:]
    squared_radii, (k1, k2) = np.square(plane).sum(1), cameras.lenses[indices, 3:].T
    factors, focal_lengths = cameras.compute_radial_factors(indices, plane), cameras.focal_lengths[indices]
    by_plane = (2 * k1 + 4 * k2 * squared_radii)[:, None, None] * plane[:, :, None] * plane[:, None]
    by_plane += factors[:, None, None] * np.eye(2)
    by_local = np.concatenate([by_plane, -by_plane @ plane[..., None]], 2)
    by_local *= (focal_lengths / local[:, 2])[:, None, None]
    by_camera = np.empty((len(points), 2, BLOCK_SIZE))
    by_camera[..., :3] = np.cross(local[:, None], by_local)
    by_camera[..., 3:6] = by_local
    by_camera[..., 7:9] = cameras.sizes.max(1)[indices, None, None] * np.eye(2)
    for column, scales in ((6, factors), (9, squared_radii), (10, squared_radii**2)):
        by_camera[..., column] = plane * (focal_lengths * scales)[:, None]
    return by_camera, by_local @ cameras.poses[indices, :, :3]


def update_cameras(cameras: Cameras, indices: np.ndarray, steps: np.ndarray) -> Cameras:
    """Apply `steps` [N, `BLOCK_SIZE`], in the parameters of `compute_jacobians`, to the cameras `indices` [N]."""
    from scipy.spatial.transform import Rotation

    poses = Rotation.from_rotvec(steps[:, :3]).as_matrix() @ cameras.poses[indices]
    poses[..., 3] += steps[:, 3:6]
    return cameras.with_camera(indices, poses, cameras.lenses[indices] + steps[:, POSE_PARAMETER_COUNT:])


def _group_observations(tracks: Tracks) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the cameras that have observations, and the indices of each one's observations."""
    indices, counts = np.unique(tracks.camera_indices, return_counts=True)
    return indices, np.split(np.argsort(tracks.camera_indices, kind="stable"), np.cumsum(counts)[:-1])


def _compute_residuals(cameras: Cameras, tracks: Tracks, points: np.ndarray) -> np.ndarray:
    """Return the observed pixels minus the projections [M, 2] of `points` [M, 3], on either side of their cameras."""
    local = cameras.transform_points(tracks.camera_indices, points)
    return tracks.pixels - cameras.apply_lenses(tracks.camera_indices, local[:, :2] / local[:, 2:])


def _linearize(
    cameras: Cameras, tracks: Tracks, points: np.ndarray, noise: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the residuals [M, 2] of `points` [M, 3] and their Jacobians, all reweighted for the Cauchy loss."""
    residuals = _compute_residuals(cameras, tracks, points)
    by_camera, by_point = compute_jacobians(cameras, tracks.camera_indices, points)
    weights = (1 + np.square(residuals / noise).sum(1, keepdims=True)) ** -0.5
    return residuals * weights, by_camera * weights[..., None], by_point * weights[..., None]


class _Problem:
    """The structure of one adjustment, which is the same in every iteration."""

    def __init__(self, reconstruction: Reconstruction, prior: LensPrior, noise: float, has_translation: bool) -> None:
        from scipy.sparse import csr_array

        self.tracks, self.prior, self.noise = reconstruction.tracks, prior, noise
        self.camera_indices, self.block_observations = _group_observations(self.tracks)
        self.block_indices = np.searchsorted(self.camera_indices, self.tracks.camera_indices)
        count = len(self.camera_indices)
        self.point_ranks = np.unique(self.tracks.point_indices, return_inverse=True)[1]
        chunk_starts = np.arange(0, self.point_ranks[-1] + 1 + POINT_CHUNK_SIZE, POINT_CHUNK_SIZE)
        self.chunks = [slice(*bounds) for bounds in pairwise(np.searchsorted(self.point_ranks, chunk_starts))]

        # `expansion` maps the free variables to all the cameras' parameters.
        variables = np.arange(count * BLOCK_SIZE).reshape(count, BLOCK_SIZE)
        is_free = np.array([True] * 3 + [has_translation] * 3 + [value > 0 for value in prior.mean_deviation])
        is_free = np.tile(is_free, (count, 1))
        is_free[0, POSE_PARAMETER_COUNT:] &= not prior.is_anchored
        is_shared = np.array([False] * POSE_PARAMETER_COUNT + [value == 0 for value in prior.camera_deviation])
        columns = np.unique(np.where(is_shared, variables[0], variables)[is_free], return_inverse=True)[1]
        self.expansion = csr_array(
            (np.ones(len(columns)), (variables[is_free], columns)), (variables.size, columns.max() + 1)
        )
        self.precisions = np.zeros((LENS_PARAMETER_COUNT, count, count))
        for precision, mean, deviation in zip(
            self.precisions, prior.mean_deviation, prior.camera_deviation, strict=True
        ):
            precision += (noise / (mean * count)) ** 2 if mean else 0
            precision += (np.eye(count) - 1 / count) * (noise / deviation) ** 2 if deviation else 0

    def compute_cost(self, reconstruction: Reconstruction) -> float:
        residuals = _compute_residuals(
            reconstruction.cameras, self.tracks, reconstruction.points[self.tracks.point_indices]
        )
        deviations = reconstruction.cameras.lenses[self.camera_indices] - self.prior.expected_lens
        prior_cost = np.einsum("ap,pab,bp->", deviations, self.precisions, deviations)
        return float(self.noise**2 * np.log1p(np.square(residuals / self.noise).sum(1)).sum() + prior_cost)

    def compute_step(self, reconstruction: Reconstruction, damping: float) -> Reconstruction:
        from scipy.linalg import cho_factor, cho_solve

        cameras, tracks = reconstruction.cameras, self.tracks
        points = reconstruction.points[tracks.point_indices]
        residuals, by_camera, by_point = _linearize(cameras, tracks, points, self.noise)

        # Whitening makes each point's Hessian the identity, so that eliminating the points subtracts a Gram matrix.
        point_hessians = tracks.sum_by_point(by_point.mT @ by_point)
        point_damping = damping * np.trace(point_hessians, axis1=1, axis2=2) + 1e-12
        whitening = np.linalg.inv(np.linalg.cholesky(point_hessians + point_damping[:, None, None] * np.eye(3))).mT
        by_point = by_point @ whitening[tracks.point_indices]
        point_gradients = tracks.sum_by_point(np.einsum("mij,mi->mj", by_point, residuals))
        residuals -= np.einsum("mij,mj->mi", by_point, point_gradients[tracks.point_indices])
        couplings = by_camera.mT @ by_point
        hessian, gradient = self._reduce_system(cameras, by_camera, couplings, residuals, damping)
        variables = cho_solve(
            cho_factor(self.expansion.T @ hessian @ self.expansion, check_finite=False),
            self.expansion.T @ gradient,
            check_finite=False,
        )
        steps = (self.expansion @ variables).reshape(-1, BLOCK_SIZE)
        point_gradients -= tracks.sum_by_point(np.einsum("mij,mi->mj", couplings, steps[self.block_indices]))
        point_steps = np.einsum("pij,pj->pi", whitening, point_gradients)
        offsets = reconstruction.points - tracks.average_by_point(cameras.positions[tracks.camera_indices])
        point_steps /= 1 - (point_steps * offsets).sum(1, keepdims=True) / np.square(offsets).sum(1, keepdims=True)
        cameras = update_cameras(cameras, self.camera_indices, np.nan_to_num(steps))
        return Reconstruction(cameras, tracks, reconstruction.points + point_steps)

    def _reduce_system(
        self, cameras: Cameras, by_camera: np.ndarray, couplings: np.ndarray, residuals: np.ndarray, damping: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the normal equations of the cameras' parameters, with the points eliminated."""
        count = len(self.camera_indices)
        hessian, gradient = np.zeros((count, count, BLOCK_SIZE, BLOCK_SIZE)), np.zeros((count, BLOCK_SIZE))
        for block, observations in enumerate(self.block_observations):
            jacobian = by_camera[observations].reshape(-1, BLOCK_SIZE)
            hessian[block, block] = jacobian.T @ jacobian * (1 + damping * np.eye(BLOCK_SIZE))
            gradient[block] = jacobian.T @ residuals[observations].ravel()
        for chunk in self.chunks:
            blocks, rows = np.unique(self.block_indices[chunk], return_inverse=True)
            dense = np.zeros((len(blocks), BLOCK_SIZE, POINT_CHUNK_SIZE, 3))
            dense[rows, :, self.point_ranks[chunk] % POINT_CHUNK_SIZE] = couplings[chunk]
            matrix = dense.reshape(-1, 3 * POINT_CHUNK_SIZE)
            gram = (matrix @ matrix.T).reshape(len(blocks), BLOCK_SIZE, len(blocks), BLOCK_SIZE)
            hessian[np.ix_(blocks, blocks)] -= gram.swapaxes(1, 2)
        deviations = cameras.lenses[self.camera_indices] - self.prior.expected_lens
        for index, precision in enumerate(self.precisions, POSE_PARAMETER_COUNT):
            hessian[:, :, index, index] += precision
            gradient[:, index] -= precision @ deviations[:, index - POSE_PARAMETER_COUNT]
        return hessian.swapaxes(1, 2).reshape(gradient.size, gradient.size), gradient.ravel()

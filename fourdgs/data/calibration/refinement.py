"""Refining the given pose and lens of each frame of one moving camera.

Autofocus changes the focal length from frame to frame, and stabilization shifts the principal point.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fourdgs.data.calibration.bundle_adjustment import LensPrior, adjust_bundle
from fourdgs.data.calibration.guided_matching import match_guided
from fourdgs.data.calibration.homography import find_dominant_homography, warp_image
from fourdgs.data.calibration.reconstruction import Cameras, Reconstruction, Tracks, triangulate_tracks
from fourdgs.data.calibration.tracking import detect_corners, track_corners
from fourdgs.data.points.cloud import get_evenly_spaced_indices
from fourdgs.geometry.camera import Camera

MAX_FRAME_COUNT = 200  # bundle adjustment's time is cubic in it
MAX_IMAGE_SIDE = 800
MIN_REFERENCE_COUNT, REFERENCE_INTERVAL = 12, 6  # frames whose corners are matched in the other frames
PARTNER_COUNT = 30  # the nearest frames in time
LENS_DEVIATION = 0.004  # of one frame from the mean, as a fraction of the image's longer side
MAX_ERRORS = 3.0, 1.5  # pixels, before each adjustment
MIN_ANGLE_DEGREES = 0.05
MIN_OBSERVATION_COUNT = 40  # in every frame
MAX_ERROR_RATIO = 0.7  # the result is used if it reduces the median error to this fraction


def refine_cameras(cameras: list[Camera], images: Iterable[np.ndarray], distance: float) -> list[Camera] | None:
    """Return cameras that fit the RGB `images` clearly better, or else `cameras`. `distance` is that of the subject.

    The first camera keeps its pose and its lens, and the camera's path keeps its scale. The result is None if there
    are too many frames, or too few static corners.
    """
    import cv2

    if len(cameras) > MAX_FRAME_COUNT:
        return None
    reduced = [_reduce_camera(camera) for camera in cameras]
    grays = [
        cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), (camera.width, camera.height), interpolation=cv2.INTER_AREA)
        for image, camera in zip(images, reduced, strict=True)
    ]
    given = Cameras.from_pinhole_cameras(reduced)
    deviations = (LENS_DEVIATION, LENS_DEVIATION, LENS_DEVIATION, 0, 0)
    prior = LensPrior((0.1, 0.1, 0.1, 0, 0), deviations, tuple(given.lenses.mean(0)), is_anchored=True)
    references = get_evenly_spaced_indices(len(cameras), max(MIN_REFERENCE_COUNT, len(cameras) // REFERENCE_INTERVAL))
    rough = _adjust_cameras(given, _track_references(reduced, grays, references, distance), prior, MAX_ERRORS[0])
    if rough is None:
        return None
    partners = {index: _select_nearest(index, len(cameras), PARTNER_COUNT) for index in references}
    result = _adjust_cameras(rough.cameras, match_guided(rough, grays, partners), prior, MAX_ERRORS[1])
    if result is None:
        return None
    baseline = triangulate_tracks(given, result.tracks, np.inf, 0)
    if np.median(result.compute_errors()) > MAX_ERROR_RATIO * np.median(baseline.compute_errors()):
        return cameras
    refined = _align_to_first(result.cameras, given)
    return [
        cameras[0],
        *(
            refined.get_pinhole_camera(index).resized(camera.width, camera.height)
            for index, camera in enumerate(cameras[1:], 1)
        ),
    ]


def _reduce_camera(camera: Camera) -> Camera:
    """Return `camera` with square pixels, and sides of at most about `MAX_IMAGE_SIDE`."""
    scale = min(1, MAX_IMAGE_SIDE / max(camera.width, camera.height))
    height = camera.height * scale * camera.fx / camera.fy
    return camera.resized(max(1, round(camera.width * scale)), max(1, round(height)))


def _select_nearest(index: int, frame_count: int, count: int) -> list[int]:
    return sorted(range(frame_count), key=lambda other: abs(other - index))[1 : count + 1]


def _track_references(
    cameras: list[Camera], images: list[np.ndarray], references: list[int], distance: float
) -> Tracks:
    """Track the corners of each reference into the frames around it."""
    import cv2

    rows, point_count = [], 0
    for index in references:
        corners = detect_corners(images[index], np.empty((0, 2), np.float32))
        ids, point_count = point_count + np.arange(len(corners)), point_count + len(corners)
        rows.append(np.column_stack([ids, np.full(len(ids), index), corners + 0.5]))
        for other in _select_nearest(index, len(cameras), 2 * len(cameras) // len(references) + 2) * (len(ids) > 0):
            matrix = find_dominant_homography(
                [cameras[index], cameras[other]], [images[index], images[other]], distance
            )
            pixels, is_tracked = track_corners(
                images[index], warp_image(images[other], matrix, images[index].shape), corners
            )
            pixels = cv2.perspectiveTransform(pixels[None], matrix)[0] + 0.5
            rows.append(np.column_stack([ids, np.full(len(ids), other), pixels])[is_tracked])
    table = np.vstack(rows)
    return Tracks.from_observations(table[:, 0], table[:, 1].astype(int), table[:, 2:])


def _adjust_cameras(cameras: Cameras, tracks: Tracks, prior: LensPrior, max_error: float) -> Reconstruction | None:
    """Return None if a frame has too few static points."""
    if len(tracks) < MIN_OBSERVATION_COUNT * len(cameras):
        return None
    reconstruction = triangulate_tracks(cameras, tracks, max_error, MIN_ANGLE_DEGREES)
    reconstruction = reconstruction.select_points(reconstruction.tracks.count_observations() >= 3)
    if reconstruction.count_camera_observations().min() < MIN_OBSERVATION_COUNT:
        return None
    return adjust_bundle(reconstruction, prior, max_error / 6, 10)


def _align_to_first(cameras: Cameras, given: Cameras) -> Cameras:
    """Apply the similarity that restores the first pose of `given` and the extent of its path."""
    rotation = given.poses[0, :, :3].T @ cameras.poses[0, :, :3]
    offsets = (cameras.positions - cameras.positions[0]) @ rotation.T
    scale = np.linalg.norm(given.positions - given.positions[0]) / np.linalg.norm(offsets)
    rotations = cameras.poses[..., :3] @ rotation.T
    translations = -rotations @ (given.positions[0] + scale * offsets)[..., None]
    return replace(cameras, poses=np.concatenate([rotations, translations], 2))

"""Background subtraction for fixed cameras."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fourdgs.data.capture import Capture, View
from fourdgs.data.frames.images import resize_frame
from fourdgs.data.framing import project_points
from fourdgs.data.points.cloud import get_evenly_spaced_indices
from fourdgs.data.points.stereo import get_stereo_downscale
from fourdgs.frame import Frame
from fourdgs.geometry.camera import Camera

MEDIAN_FRAME_COUNT = 15
CHANGE_THRESHOLD = 20.0  # of 255, in any channel; above sensor noise and compression artifacts
MIN_VOTE_COUNT = 2
VOTE_RADIUS = 2  # pixels


class Changes(NamedTuple):
    """One view, at the size of its camera's background."""

    camera: Camera
    frame: Frame
    mask: np.ndarray  # [H, W] bool: where `frame` differs from the background


class ChangeDetector:
    """Compares a rig's training views with their cameras' temporal medians, at the resolution of stereo matching."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.camera_views: dict[str, dict[float, View]] = {}  # for each camera, its views by time
        for view in capture.train:
            self.camera_views.setdefault(view.camera_id, {})[view.time] = view
        self._backgrounds = capture.background_cache

    def select_cameras(self, count: int) -> list[str]:
        """Up to `count` evenly spaced camera ids."""
        camera_ids = list(self.camera_views)
        return [camera_ids[index] for index in get_evenly_spaced_indices(len(camera_ids), count)]

    def get_background(self, camera_id: str) -> tuple[Camera, Frame]:
        if camera_id not in self._backgrounds:
            views = list(self.camera_views[camera_id].values())
            views = [views[index] for index in get_evenly_spaced_indices(len(views), MEDIAN_FRAME_COUNT)]
            camera = views[0].camera.downscale(get_stereo_downscale(views[0].camera))
            self.capture.prefetch(views)
            frames = [resize_frame(self.capture.frame(view), (camera.width, camera.height)) for view in views]
            self._backgrounds[camera_id] = (
                camera,
                Frame(_compute_median([frame.rgba for frame in frames]), frames[0].mask),
            )
        return self._backgrounds[camera_id]

    def detect_changes(self, view: View) -> Changes:
        import cv2

        camera, background = self.get_background(view.camera_id)
        frame = resize_frame(self.capture.frame(view), (camera.width, camera.height))
        # Premultiplied, since the color of a transparent pixel is arbitrary.
        images = [image.rgba for image in (frame, background)]
        if self.capture.has_alpha:
            images = [cv2.cvtColor(image, cv2.COLOR_RGBA2mRGBA) for image in images]
        difference = cv2.blur(cv2.absdiff(*images), (3, 3))
        return Changes(camera, frame, cv2.inRange(difference, np.zeros(4), np.full(4, CHANGE_THRESHOLD)) == 0)

    def detect_all_changes(self, camera_ids: Iterable[str], time: float) -> list[Changes]:
        """For each of the cameras that has a view at `time`."""
        views = [view for camera_id in camera_ids if (view := self.camera_views[camera_id].get(time))]
        self.capture.prefetch(views)
        return [self.detect_changes(view) for view in views]


def dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    import cv2

    return cv2.dilate(mask.view(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8)).view(bool)


def compute_vote_fraction(changes: Iterable[Changes], points: np.ndarray) -> np.ndarray:
    """Return the fraction [N] of the cameras that see each of `points` [N, 3] in which it lies on changed pixels."""
    vote_count, camera_count = np.zeros((2, len(points)))
    for camera, _, mask in changes:
        pixels, _, visible = project_points(camera, points)
        x, y = pixels[visible].astype(int).T
        vote_count[visible] += dilate_mask(mask, VOTE_RADIUS)[y, x]
        camera_count += visible
    return vote_count / np.maximum(camera_count, MIN_VOTE_COUNT)


def _compute_median(images: list[np.ndarray]) -> np.ndarray:
    """Return the per-pixel median, by a sorting network over whole images, which is much faster than np.median."""
    for iteration in range(len(images)):
        for index in range(iteration % 2, len(images) - 1, 2):
            pair = images[index], images[index + 1]
            images[index], images[index + 1] = np.minimum(*pair), np.maximum(*pair)
    return images[len(images) // 2]

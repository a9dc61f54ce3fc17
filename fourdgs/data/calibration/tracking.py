"""Tracking corners through a video with Lucas-Kanade, and selecting its keyframes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fourdgs.data.calibration.reconstruction import Tracks
from fourdgs.data.frames.limits import Size
from fourdgs.data.frames.videos import read_video

CORNER_COUNT = 700
CORNER_QUALITY = 0.003  # low, so that a plain background has corners beside a textured subject
CORNER_SPACING = 1 / 40  # of the mean side
REFILL_FRACTION = 0.9  # of the corners after the last detection; below it, more are detected
WINDOW_SIZE = 15
PYRAMID_LEVEL_COUNT = 4
MAX_ROUND_TRIP_ERROR = 0.5  # pixels
MIN_TRACKED_COUNT = 20
MIN_TRACKED_FRACTION = 0.1
MAX_SKIPPED_FRAME_COUNT = 3  # a flash or a shake; a longer loss is a cut
SHARPNESS_RADIUS = 5  # frames
KEYFRAME_DISPLACEMENT = 0.03  # of the longer side
KEYFRAME_COUNT_RANGE = 12, 80  # unless the overlap requires more
MIN_KEYFRAME_OVERLAP = 0.6


@dataclass(frozen=True, eq=False)
class VideoTracks:
    point_ids: list[np.ndarray]  # for each frame [K], increasing; empty if the frame was skipped
    pixels: list[np.ndarray]  # for each frame [K, 2]
    colors: np.ndarray  # [P, 3] by point id
    relative_sharpness: np.ndarray  # [F] as a fraction of the median of the neighboring frames
    frame_indices: np.ndarray  # of the longest run of frames without a cut

    def get_tracks(self, frame_indices: np.ndarray) -> Tracks:
        """Return the observations in `frame_indices`, which are the camera indices. Point indices are point ids."""
        point_ids = np.concatenate([self.point_ids[index] for index in frame_indices])
        cameras = np.repeat(frame_indices, [len(self.point_ids[index]) for index in frame_indices])
        pixels = np.concatenate([self.pixels[index] for index in frame_indices]).astype(np.float64)
        order = np.argsort(point_ids, kind="stable")
        return Tracks(point_ids[order], cameras[order], pixels[order], len(self.colors))

    def match_frames(self, first: int, second: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixels [N, 2] in each frame of the points that both observe."""
        _, rows, columns = np.intersect1d(self.point_ids[first], self.point_ids[second], True, return_indices=True)
        return self.pixels[first][rows].astype(np.float64), self.pixels[second][columns].astype(np.float64)


def track_video(path: Path, frame_count: int, size: Size) -> VideoTracks:
    import cv2
    from scipy.ndimage import median_filter

    point_ids, pixels, sharpness, colors = [], [], [], [np.empty((0, 3), np.uint8)]
    runs: list[list[int]] = []
    ids, corners, previous, next_id, refill_count = np.empty(0, int), np.empty((0, 2), np.float32), None, 0, 0.0
    for index, rgba in read_video(path, range(frame_count), True, size):
        gray = cv2.cvtColor(rgba, cv2.COLOR_RGBA2GRAY)
        sharpness.append(cv2.Laplacian(cv2.GaussianBlur(gray, (0, 0), 1.0), cv2.CV_32F).std())
        moved, is_tracked = track_corners(previous, gray, corners)
        if is_tracked.sum() >= max(MIN_TRACKED_COUNT, MIN_TRACKED_FRACTION * len(ids)):
            ids, corners = ids[is_tracked], moved[is_tracked]
        elif runs and len(runs[-1]) > 1 and index - runs[-1][-1] <= MAX_SKIPPED_FRAME_COUNT:
            point_ids.append(ids[:0])
            pixels.append(corners[:0])
            continue
        else:
            ids, corners = ids[:0], corners[:0]
            runs.append([])
        if len(ids) <= refill_count:
            detected = detect_corners(gray, corners)
            colors.append(rgba[detected[:, 1].astype(int), detected[:, 0].astype(int), :3])
            ids, corners = np.append(ids, next_id + np.arange(len(detected))), np.vstack([corners, detected])
            next_id, refill_count = next_id + len(detected), REFILL_FRACTION * len(ids)
        point_ids.append(ids)
        pixels.append(corners + 0.5)
        runs[-1].append(index)
        previous = gray
    relative_sharpness = sharpness / np.maximum(median_filter(sharpness, 2 * SHARPNESS_RADIUS + 1), 1e-6)
    return VideoTracks(point_ids, pixels, np.vstack(colors), relative_sharpness, np.array(max(runs, key=len)))


def select_keyframes(video: VideoTracks, size: Size) -> np.ndarray:
    """Start a keyframe when the image has moved or lost overlap: the sharpest of the last frames until then."""
    frames = video.frame_indices
    max_interval, min_interval = (max(1, len(frames) // count) for count in KEYFRAME_COUNT_RANGE)
    positions = [0]
    for position in range(1, len(frames)):
        first, second = video.match_frames(frames[positions[-1]], frames[position])
        interval = position - positions[-1]
        if (
            len(first) <= MIN_KEYFRAME_OVERLAP * len(video.point_ids[frames[positions[-1]]])
            or interval >= max_interval
            or (
                interval >= min_interval
                and np.median(np.linalg.norm(first - second, axis=1)) > KEYFRAME_DISPLACEMENT * max(size)
            )
        ):
            candidates = range(position, position - interval // 3 - 1, -1)
            positions.append(max(candidates, key=lambda candidate: video.relative_sharpness[frames[candidate]]))
    return frames[np.union1d(positions, [len(frames) - 1])]


def track_corners(previous: np.ndarray | None, gray: np.ndarray, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the new positions [K, 2] of `corners`, and which of them [K] also track back to where they were."""
    import cv2

    if previous is None or not len(corners):
        return corners, np.zeros(len(corners), bool)

    def compute_flow(source: np.ndarray, target: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        moved, status, _ = cv2.calcOpticalFlowPyrLK(
            source, target, points, points.copy(), winSize=(WINDOW_SIZE, WINDOW_SIZE), maxLevel=PYRAMID_LEVEL_COUNT
        )
        return moved, status.ravel() > 0

    moved, is_found = compute_flow(previous, gray, corners)
    returned, is_returned = compute_flow(gray, previous, moved)
    is_inside = ((moved > WINDOW_SIZE / 2) & (moved < np.array(gray.shape[::-1]) - WINDOW_SIZE / 2)).all(1)
    is_consistent = np.linalg.norm(returned - corners, axis=1) < MAX_ROUND_TRIP_ERROR
    return moved, is_found & is_returned & is_inside & is_consistent


def detect_corners(gray: np.ndarray, existing: np.ndarray) -> np.ndarray:
    import cv2

    spacing, margin = max(3, round(CORNER_SPACING * np.mean(gray.shape))), WINDOW_SIZE // 2 + 1
    mask = np.zeros_like(gray)
    mask[margin:-margin, margin:-margin] = 1
    for x, y in existing.round().astype(int).tolist():
        cv2.circle(mask, (x, y), spacing, (0,), -1)
    corners = cv2.goodFeaturesToTrack(gray, max(1, CORNER_COUNT - len(existing)), CORNER_QUALITY, spacing, mask=mask)
    return existing[:0] if corners is None else corners.reshape(-1, 2)

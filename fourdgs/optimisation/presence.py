"""The intervals in which a segmented subject exists. Views of the others are not trained on: windows reproduce them."""

import math
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import torch

from fourdgs.data import Capture, View
from fourdgs.data.framing import project_points
from fourdgs.scene import Scene
from fourdgs.scene.scene import DEFAULT_CUTOFF, MIN_ALPHA

PREFETCH_VIEW_COUNT = 16


@dataclass(frozen=True)
class Presence:
    intervals: list[tuple[float, float]]  # [start, end) in the capture's time units; the outer bounds may be infinite

    @staticmethod
    def from_capture(capture: Capture) -> "Presence":
        timestamps = [(time, list(views)) for time, views in groupby(capture.train, lambda view: view.time)]
        if len(timestamps) < 2 or not capture.is_segmented:
            return ALWAYS_PRESENT
        is_present = []
        for index, (_, views) in enumerate(timestamps):
            capture.prefetch(upcoming[0] for _, upcoming in timestamps[index : index + PREFETCH_VIEW_COUNT])
            is_present.append(not _is_subject_absent(capture, views))
        times = np.array([time for time, _ in timestamps])
        bounds = np.concatenate([[-math.inf], (times[1:] + times[:-1]) / 2, [math.inf]])
        changes = bounds[np.diff(is_present, prepend=False, append=False)].reshape(-1, 2)
        return Presence([(start, end) for start, end in changes.tolist()])

    def select_views(self, capture: Capture) -> Capture:
        if self in (ALWAYS_PRESENT, NEVER_PRESENT):
            return capture
        views = [view for view in capture.train if any(start <= view.time < end for start, end in self.intervals)]
        return replace(capture, train=views)

    def get_center_time(self, capture: Capture) -> float:
        """The middle of the longest interval, as a fraction of the clip."""
        if self in (ALWAYS_PRESENT, NEVER_PRESENT):
            return 0.5
        clip = capture.setting
        intervals = (np.clip(self.intervals, clip.start, clip.end) - clip.start) / (clip.end - clip.start)
        return float(intervals[np.diff(intervals).argmax()].mean())

    def apply_windows(self, scene: Scene) -> Scene:
        """A copy of each Gaussian for each interval in which it appears."""
        if self == ALWAYS_PRESENT:
            return scene
        if self == NEVER_PRESENT:  # pruning keeps a few faint Gaussians
            scene = scene.clone()
            scene.opacity_raw.clamp_(max=math.log(MIN_ALPHA / 2))
            return scene
        duration = scene.setting.end - scene.setting.start
        windows = torch.tensor(self.intervals, dtype=torch.float64)
        windows = windows.clamp(scene.setting.start, scene.setting.end + 1e-6 * duration)
        radius = math.sqrt(-2 * math.log(DEFAULT_CUTOFF)) * scene.time_scale
        overlaps = (scene.time_center + radius >= windows[:, 0]) & (scene.time_center - radius < windows[:, 1])
        gaussian_indices, window_indices = overlaps.nonzero().unbind(1)
        return replace(scene.select(gaussian_indices), window=windows[window_indices])


ALWAYS_PRESENT, NEVER_PRESENT = Presence([(-math.inf, math.inf)]), Presence([])


def _is_subject_absent(capture: Capture, views: list[View]) -> bool:
    """Whether `views` are all transparent, although one of them points at the scene's center."""
    center = np.array([capture.setting.origin])
    return not any(capture.frame(view).rgba[..., 3].any() for view in views) and any(
        project_points(view.camera, center)[2][0] for view in views
    )

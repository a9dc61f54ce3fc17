"""The normalized coordinates and time that training works in, so that results do not depend on a capture's own."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fourdgs.data import Capture
from fourdgs.errors import InputError
from fourdgs.geometry.camera import Camera
from fourdgs.render.conventions import NORMALIZED_CAMERA_DISTANCE
from fourdgs.scene import Scene, Setting


@dataclass(frozen=True)
class SceneNormalization:
    """The subject is at the origin, the cameras are NORMALIZED_CAMERA_DISTANCE away, and time runs from 0 to 1."""

    source: Setting
    scene_scale: float  # source lengths in one normalized length

    @staticmethod
    def from_capture(capture: Capture) -> "SceneNormalization":
        return SceneNormalization(capture.setting, capture.distance / NORMALIZED_CAMERA_DISTANCE)

    @property
    def is_still(self) -> bool:
        return self.source.start == self.source.end

    @property
    def duration(self) -> float:
        return self.source.end - self.source.start or 1.0

    def camera(self, camera: Camera) -> Camera:
        return camera.to_frame(self.source.origin, self.scene_scale)

    def position(self, position: Any) -> Any:
        return (position - self.source.origin) / self.scene_scale

    def time(self, time: Any) -> Any:
        return (time - self.source.start) / self.duration

    def from_source(self, scene: Scene, sh_degree: int) -> Scene:
        if scene.tracks is not None:
            raise InputError(f"initial.tracks must be None, got {len(scene.tracks)} tracks")
        if scene.window is not None:
            raise InputError(f"initial.window must be None, got shape {tuple(scene.window.shape)}")
        if scene.sh_degree > sh_degree:
            raise InputError(f"initial.sh_degree={scene.sh_degree} exceeds model.sh_degree={sh_degree}")
        shift = -self.source.start / self.duration
        scene = scene.transformed(unit=1 / self.scene_scale, time_unit=1 / self.duration, time_shift=shift)
        scene.position.add_(scene.rows.new_tensor(self.position(np.array(scene.setting.origin))))
        return Scene(scene.rows, sh_degree)

    def to_source(self, scene: Scene) -> Scene:
        restored = scene.transformed(unit=self.scene_scale, time_unit=self.duration, time_shift=self.source.start)
        return replace(restored, setting=replace(self.source, near_distance=restored.setting.near_distance))

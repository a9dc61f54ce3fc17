"""Per-camera corrections: color, pose and time."""

import numpy as np
import torch
from torch import Tensor, nn

from fourdgs.errors import InputError
from fourdgs.optimisation.components import Correction, SetupContext
from fourdgs.optimisation.settings import Handheld
from fourdgs.validation import NonNegativeFloat, validate_arguments


class _PerCameraCorrection(Correction):
    """A row of `values` for each camera. Their mean is left to the scene, which held-out cameras see as it is.

    Under `Handheld` with given poses, the first frame is the reference for the other cameras, and keeps its values.
    """

    is_capturable = True
    width: int

    @validate_arguments
    def __init__(self, learning_rate: NonNegativeFloat) -> None:
        super().__init__()
        self.learning_rate = learning_rate

    def setup(self, run: SetupContext) -> None:
        self.values = nn.Parameter(torch.zeros(run.camera_count, self.width))
        self.is_anchored = isinstance(run.model, Handheld) and run.capture.layout != "videos"

    def get_centered_row(self, camera_index: Tensor) -> Tensor:
        row = self.values.index_select(0, camera_index)[0]
        return row * (camera_index > 0) if self.is_anchored else row - self.values.mean(0)


class ColorCorrection(_PerCameraCorrection):
    """A gain for each camera and channel: exposure and white balance."""

    width = 3

    def __init__(self, learning_rate: NonNegativeFloat = 2e-3, only_rigs: bool = False) -> None:
        super().__init__(learning_rate)
        self.only_rigs = only_rigs

    def is_enabled(self, run: SetupContext) -> bool:
        return run.capture.is_rig or not self.only_rigs

    def forward(self, camera_index: Tensor) -> dict[str, Tensor]:
        return {"color_gain": self.get_centered_row(camera_index)}


class CameraOptimizer(_PerCameraCorrection):
    """Pose refinement: a rotation vector, then a translation."""

    width = 6

    def __init__(self, learning_rate: NonNegativeFloat = 1e-4) -> None:
        super().__init__(learning_rate)

    def forward(self, camera_index: Tensor) -> dict[str, Tensor]:
        rotation, translation = self.get_centered_row(camera_index).split(3)
        return {"rotation": rotation, "translation": translation}


class TimeOffset(_PerCameraCorrection):
    """Each fixed camera's delay, in frames."""

    width = 1

    def __init__(self, learning_rate: NonNegativeFloat = 5e-3, only_synchronized: bool = False) -> None:
        super().__init__(learning_rate)
        self.only_synchronized = only_synchronized

    def is_enabled(self, run: SetupContext) -> bool:
        """With `only_synchronized`, it refines measured offsets: cameras that start together are left alone."""
        has_offsets = len(set(run.capture.start_offsets.values())) > 1 and not run.normalization.is_still
        return not self.only_synchronized or (has_offsets and not run.deformation_config)

    def setup(self, run: SetupContext) -> None:
        timestamps = np.unique([view.time for view in run.capture.train])
        if not run.capture.is_rig or len(timestamps) < 2 or run.deformation_config:
            raise InputError("TimeOffset needs videos from fixed cameras, and a model without tracks")
        super().setup(run)
        self.frame_duration = float(np.median(np.diff(run.normalization.time(timestamps))))

    def forward(self, camera_index: Tensor) -> dict[str, Tensor]:
        return {"time_offset": self.frame_duration * self.get_centered_row(camera_index)}

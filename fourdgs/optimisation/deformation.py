"""How Gaussians move during training, beside their own velocities."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fourdgs.optimisation.components import Component, SetupContext, StepContext
from fourdgs.optimisation.densification import Round
from fourdgs.optimisation.motion import linearization
from fourdgs.optimisation.motion.baking import bake, choose_sample_times
from fourdgs.optimisation.motion.clusters import RigidClusters
from fourdgs.optimisation.motion.graph import TimeRange
from fourdgs.optimisation.settings import Tracked
from fourdgs.optimisation.table import Edit, Table
from fourdgs.render.base import Gradients
from fourdgs.render.conventions import NORMALIZED_CAMERA_DISTANCE
from fourdgs.scene import Scene

TRACK_TOLERANCE = 0.05  # pixels; a track needs no keyframe to remove an error smaller than this
MIN_KEYFRAME_BUDGET, GAUSSIANS_PER_KEYFRAME = 10_000, 4  # by default, tracks then take about a third of the file


class Deformation(Component):
    uses_clusters = False  # the schedule starts from the middle of the clip, with the coarse budget of tracks

    def forward(self, table: Table, time: float) -> Tensor | None:
        """A dual quaternion [N, 8] for each Gaussian, or None for the identity."""
        raise NotImplementedError

    def backward(self, poses: Tensor, gradients: Gradients, step: StepContext) -> None:
        """Pass `gradients.poses` back to the parameters."""
        assert gradients.poses is not None
        poses.backward(gradients.poses.where(gradients.visibility_mask[:, None], 0))

    def bake(self, scene: Scene, table: Table, is_preview: bool) -> Scene:
        """`scene`, on the CPU, with this motion stored as tracks: a file plays nothing else."""
        raise NotImplementedError

    @property
    def is_coarse_fit(self) -> bool:
        """Whether, in the coarse stage, this alone explains motion: velocities and lifetimes are then frozen."""
        return False

    def compute_penalties(self) -> dict[str, Tensor]:
        """For logging: the values, at the last `forward`, of penalties that `backward` adds."""
        return {}

    def end_coarse_stage(self, table: Table) -> Edit | None:
        return None

    def update(self, table: Table, round: Round, time_range: TimeRange) -> None:
        """Called after each round's densification."""


class IdentityDeformation(Deformation):
    is_capturable = True

    def forward(self, table: Table, time: float) -> None:
        return None

    def bake(self, scene: Scene, table: Table, is_preview: bool) -> Scene:
        return scene


class RigidDeformation(Deformation):
    """The rigid clusters of `model=tracks`, or of a linear model's warm start. Otherwise the identity."""

    is_capturable = uses_clusters = True

    def setup(self, run: SetupContext) -> None:
        self._run, self.clusters = run, self._create_clusters(run)

    @staticmethod
    def _create_clusters(run: SetupContext) -> RigidClusters | None:
        config = run.deformation_config
        return RigidClusters(config, run.create_generator(), run.stepper, run.runner) if config else None

    @property
    def is_coarse_fit(self) -> bool:
        return self.clusters is not None

    def forward(self, table: Table, time: float) -> Tensor | None:
        return self.clusters.compute_transforms(table.node_indices, time) if self.clusters else None

    def backward(self, poses: Tensor, gradients: Gradients, step: StepContext) -> None:
        assert self.clusters is not None
        config = self.clusters.model
        learning_rate = config.field_rate * config.field_decay ** (step.progress**2)
        self.clusters.backward_and_step(gradients, step.table.node_indices, step.batch.step, learning_rate)

    def compute_penalties(self) -> dict[str, Tensor]:
        return self.clusters.compute_penalties() if self.clusters else {}

    def end_coarse_stage(self, table: Table) -> Edit | None:
        """Gaussians may fade from now on, and a linear model replaces its clusters by straight paths."""
        clusters, scene, keeps_tracks = self.clusters, Scene(table.rows), isinstance(self._run.model, Tracked)
        if clusters is None:
            return None
        self.clusters = clusters if keeps_tracks else None
        if keeps_tracks or not clusters:
            scene.time_scale_raw.clamp_(max=math.log(clusters.model.initial_time_scale))
            return None
        poses, limit = clusters.sample(np.linspace(0, 1, linearization.SAMPLES)), self._run.budget.coarse_gaussians
        return linearization.linearize_trajectories(
            scene, table.node_indices, poses, limit, self._run.create_generator()
        )

    def update(self, table: Table, round: Round, time_range: TimeRange) -> None:
        if self.clusters is not None:
            node_indices = self.clusters.rebuild_graph(Scene(table.rows), round, time_range)
            if node_indices is not None:
                table.node_indices.copy_(node_indices)

    def bake(self, scene: Scene, table: Table, is_preview: bool) -> Scene:
        if not self.clusters:
            return scene
        views = self._run.capture.train
        times = choose_sample_times(self._run.normalization.time(np.array([view.time for view in views])), is_preview)
        tolerance = TRACK_TOLERANCE * (NORMALIZED_CAMERA_DISTANCE / views[0].camera.fy)
        poses, budget = self.clusters.sample(times).transpose(0, 1), self.clusters.model.max_keyframes
        if budget is None:
            budget = max(MIN_KEYFRAME_BUDGET, self._run.budget.gaussians // GAUSSIANS_PER_KEYFRAME)
        return bake(
            scene, table.node_indices.cpu(), torch.from_numpy(times), poses, tolerance, None if is_preview else budget
        )

    def get_extra_state(self) -> dict[str, Any] | None:
        return None if self.clusters is None else self.clusters.state()

    def set_extra_state(self, state: dict[str, Any] | None) -> None:
        self.clusters = None if state is None else self._create_clusters(self._run)
        if state is not None:
            if self.clusters is None:
                raise RuntimeError("the state has rigid clusters, and this model has none")
            self.clusters.load_state(state)

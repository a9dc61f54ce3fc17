"""The trainer: the order of a step, with no framework around it."""

import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsFloat

import numpy as np
import torch
from torch import Tensor

from fourdgs.data import Capture
from fourdgs.errors import InputError
from fourdgs.formats.checkpoint import read_checkpoint, write_checkpoint
from fourdgs.frame import DeviceFrame, Frame
from fourdgs.geometry.camera import Camera
from fourdgs.kernels.stepper import create_stepper
from fourdgs.losses import Loss, PhotometricLoss
from fourdgs.optimisation import adam
from fourdgs.optimisation.backdrop import add_backdrop
from fourdgs.optimisation.component_set import ComponentSet, add_regularizer_gradients
from fourdgs.optimisation.components import (
    Constraint,
    Correction,
    Regularizer,
    RegularizerInputs,
    SetupContext,
    StepContext,
)
from fourdgs.optimisation.corrections import ColorCorrection, TimeOffset
from fourdgs.optimisation.culling import compute_windows
from fourdgs.optimisation.deformation import Deformation, RigidDeformation
from fourdgs.optimisation.densification import Densification, GradientDensification, Round
from fourdgs.optimisation.free_space import FreeSpace
from fourdgs.optimisation.handheld.rendered_view import add_hole_backdrop
from fourdgs.optimisation.handheld.stages import HandheldStages
from fourdgs.optimisation.identity import describe_settings
from fourdgs.optimisation.initialization import create_initial_scene
from fourdgs.optimisation.models import Budget, get_default_model, get_deformation_config, get_time_unit
from fourdgs.optimisation.optimizers import create_optimizer
from fourdgs.optimisation.penalties import compute_gaussian_penalties, fade_hidden_gaussians
from fourdgs.optimisation.presence import Presence
from fourdgs.optimisation.residual_seeding import ResidualImage, create_seeds, insert_seeds
from fourdgs.optimisation.sampling import ViewSampler
from fourdgs.optimisation.schedule import Schedule, compute_ramp
from fourdgs.optimisation.settings import AdamSettings, Handheld, Linear, MultiView, Tracked
from fourdgs.optimisation.sh_quantization import ShQuantization
from fourdgs.optimisation.space import SceneNormalization
from fourdgs.optimisation.table import Edit, Table
from fourdgs.optimisation.velocity_smoothing import VelocitySmoothing
from fourdgs.render import create_renderer
from fourdgs.render.base import Gradients, Renderer
from fourdgs.scene import Scene
from fourdgs.scene.viewpoint import choose_viewpoint

MIN_TIME_SCALE_FRAMES = 0.4  # a Gaussian with a smaller deviation would flicker between frames
SEEDING_PROGRESS_RANGE = 0.16, 0.7
FULL_COUNT_PROGRESS = 0.6  # the limit on the count rises until this far through the run


@dataclass(frozen=True)
class StepReport:
    """On a GPU, reading a value waits for the step to finish."""

    step: int
    view: str
    _loss: SupportsFloat
    _l1: SupportsFloat
    _terms: Mapping[str, SupportsFloat]

    @property
    def loss(self) -> float:
        """The image loss."""
        return float(self._loss)

    @property
    def l1(self) -> float:
        return float(self._l1)

    @property
    def terms(self) -> dict[str, float]:
        """The value of each regularizer that applied."""
        return {name: float(value) for name, value in self._terms.items()}


class Fit:
    def __init__(
        self,
        capture: Capture,
        steps: int | None = None,
        *,
        seed: int = 0,
        model: Linear | None = None,
        optimizer: AdamSettings | None = None,
        densification: Densification | None = None,
        loss: Loss | None = None,
        renderer: Renderer | None = None,
        initial: Scene | None = None,  # start from these Gaussians, in the capture's coordinates and time units
        deformation: Deformation | None = None,
        corrections: Mapping[str, Correction | None] | None = None,
        regularizers: Mapping[str, Regularizer | None] | None = None,
        constraints: Mapping[str, Constraint | None] | None = None,
    ) -> None:
        self.capture, self.space = capture, SceneNormalization.from_capture(capture)
        self.model = model or get_default_model(capture)
        self._is_multi_view = isinstance(self.model, MultiView) and capture.is_rig
        self._presence = Presence.from_capture(capture)
        capture = self._presence.select_views(capture)
        self.optimizer = optimizer or AdamSettings()
        self.densification = densification or GradientDensification()
        self.loss = loss or PhotometricLoss()
        self.renderer = renderer or create_renderer()
        self.deformation = deformation or RigidDeformation()
        has_clusters = self.deformation.uses_clusters and (initial is None or isinstance(self.model, Tracked))
        deformation_config = get_deformation_config(self.model, capture) if has_clusters else None
        self.budget = Budget.from_capture(self.model, capture)
        self._coarse_budget = Budget.from_capture(deformation_config or self.model, capture)
        steps = self.budget.steps if steps is None else steps
        if steps < 1 or seed < 0:
            raise InputError(f"steps must be at least 1 and the seed at least 0, not {steps} and {seed}")
        self._stages = None
        if isinstance(self.model, Handheld):
            self._stages = HandheldStages(capture, self.model, self.budget, seed)
            capture = self._stages.capture
        self.step = 0
        self._unchecked_reports: list[StepReport] = []
        times = self.space.time(np.array([view.time for view in capture.train]))
        self.schedule = Schedule(
            self.model, deformation_config, times, seed, steps, center_time=self._presence.get_center_time(capture)
        )
        timestamp_count = self._timestamp_count = len(np.unique(times))
        frames_per_view = self.model.fewest_views / (len(times) / timestamp_count)
        self._min_time_scale = max(MIN_TIME_SCALE_FRAMES, frames_per_view) / timestamp_count

        device, stepper = self.renderer.device, create_stepper(self.renderer.kernel_backend)
        self._sampler = ViewSampler(capture, self.space, device)
        self._run = SetupContext(
            *(capture, self.space, self.model, deformation_config, self.budget, self._sampler.camera_count),
            *(self.renderer.runner, stepper, self._create_generator, get_time_unit(self.model, capture)),
        )
        self._gaussian_optimizer = create_optimizer(self.optimizer)
        if corrections is None:
            corrections = {"color": ColorCorrection(only_rigs=True), "time": TimeOffset(only_synchronized=True)}
        if self._stages:
            corrections = {**self._stages.create_corrections(), **corrections}
        if constraints is None:
            constraints = {"velocity_smoothing": VelocitySmoothing(), "sh_quantization": ShQuantization()}
        singletons = {"deformation": self.deformation, "optimizer": self._gaussian_optimizer}
        self.components = ComponentSet(self._run, device, singletons, corrections, regularizers or {}, constraints)
        self._can_merge_step = self.components.is_capturable and self.renderer.can_defer(self.loss)
        if initial is not None:
            self.table = self._create_table(self.space.from_source(initial, self.model.sh_degree))

    def __repr__(self) -> str:
        names = type(self.model).__name__, type(self.renderer).__name__
        return f"Fit(step={self.step}, steps={self.steps}, model={names[0]}, renderer={names[1]})"

    def _create_table(self, scene: Scene) -> Table:
        rows = scene.rows.to(self.renderer.device)
        return Table.from_rows(rows, self.components.create_buffers(rows))

    @cached_property
    def table(self) -> Table:
        """Seeded on first use, which spares a resumed run the search for points."""
        if self._stages:
            return self._create_table(self._stages.create_static_scene())
        # Tracks must explain all the motion before any Gaussian is allowed to fade instead.
        fading = not self.deformation.is_coarse_fit and not self.space.is_still
        point_count, seed = self._coarse_budget.initial_points, self.schedule.seed
        return self._create_table(create_initial_scene(self._run.capture, self.model, point_count, fading, seed))

    @cached_property
    def free_space(self) -> FreeSpace:
        """First read before any step changes the initial Gaussians."""
        return FreeSpace.estimate(self.capture, self.table.rows)

    @property
    def steps(self) -> int:
        return self.schedule.steps

    @property
    def progress(self) -> float:
        return min(1.0, self.schedule.progress(self.step))

    @property
    def count(self) -> int:
        return len(self.table)

    @property
    def shrink(self) -> int:
        """The factor by which images are downscaled now."""
        return self.schedule.get_downscale_and_stride(self.step, self.capture.train[0].camera)[0]

    @property
    def stage(self) -> str:
        stride = self.schedule.get_downscale_and_stride(min(self.step, self.steps - 1), self.capture.train[0].camera)[1]
        if self.progress < self.model.coarse_until:
            return "coarse"
        return "fine" if stride == 1 else f"fine, 1 pixel in {stride**2} a step"

    def parameters(self) -> Iterator[Tensor]:
        """The Gaussians' rows [N, 64] in normalized space, which densification replaces, then each component's."""
        yield self.table.rows
        for component in self.components.by_name.values():
            yield from component.parameters()

    def compute_hyperparameters(self) -> np.ndarray:
        """[fields of AdamHyperparameters, 64] for the next step."""
        progress = self.progress
        is_time_frozen = self.space.is_still or (self.deformation.is_coarse_fit and progress < self.model.coarse_until)
        min_time_scale = None if is_time_frozen else self._min_time_scale
        return adam.compute_hyperparameters(
            self.optimizer, self.model, self.count, self.step, progress, min_time_scale, self._run.time_unit
        )

    @torch.no_grad()
    def compute_penalties(self) -> dict[str, float]:
        """The weighted values of the built-in penalties, on the next step's view. It costs several steps."""
        camera, time, frame, _ = self._sampler.sample_view(self.schedule, self.step)
        batch = self._sampler.create_batch(self.schedule, self.step, camera, time, frame, 0.0)
        scene, poses = self._get_training_scene(), self.deformation.forward(self.table, batch.time)
        penalties = (
            compute_gaussian_penalties(scene, poses, batch, self.optimizer) | self.deformation.compute_penalties()
        )
        return {name: float(value) for name, value in penalties.items()}

    def _get_training_scene(self) -> Scene:
        return Scene(self.table.rows, self.model.sh_degree, self.free_space.setting)

    def advance(self) -> StepReport:
        """Train on the schedule's next view."""
        camera, time, frame, name = self._sampler.sample_view(self.schedule, self.step)
        if self._stages and self.progress < self._stages.static_until:
            frame = self._stages.mask_moving_pixels(name, frame)
        return self.train_on(camera, time, frame, name)

    def train_on(
        self, camera: Camera, time: float, image: Frame | DeviceFrame | Tensor, name: str = "given"
    ) -> StepReport:
        """One step on any image, with `camera` and `time` in the capture's coordinates and time units."""
        frame = Frame.from_image(image) if isinstance(image, Tensor) else image
        batch = self._sampler.create_batch(
            self.schedule, self.step, camera, time, frame, self.optimizer.overdraw_penalty
        )
        hyperparameters, progress = self.compute_hyperparameters(), self.progress
        next_progress = min(1.0, self.schedule.progress(self.step + 1))
        camera_index = self._sampler.get_camera_index(camera)
        step = StepContext(self._run, self.table, batch, camera_index, progress, next_progress, hyperparameters[0].item)
        with self.renderer.runner.defer_calls() if self._can_merge_step else nullcontext():
            report = self._update_parameters(step, hyperparameters, name)
        for constraint in self.components.constraints.values():
            constraint.forward(step)
        if after_step := getattr(self.densification, "after_step", None):
            after_step(step)
        self.step += 1
        if progress < max(self.model.coarse_until, 1e-9) <= next_progress:
            self._apply_edit(self.deformation.end_coarse_stage(self.table))
        if self._stages and self._stages.is_seeding_due(progress, next_progress):
            self._add_stage_seeds(self._stages)
        if self.step % self.schedule.round_steps == 0 and self.step < self.steps:
            self._refine_gaussians()
        return report

    def _update_parameters(self, step: StepContext, hyperparameters: np.ndarray, name: str) -> StepReport:
        components, batch, scene = self.components, step.batch, self._get_training_scene()
        with nullcontext() if self.deformation.is_capturable else torch.enable_grad():
            poses = self.deformation.forward(step.table, batch.time)
        inputs, terms = None, {}
        if components.regularizers:  # first, because their renders overwrite the renderer's gradients
            leaves = [None if tensor is None else tensor.detach().requires_grad_() for tensor in (scene.rows, poses)]
            inputs = RegularizerInputs(step, replace(scene, rows=leaves[0]), leaves[1], self.renderer)  # type: ignore[arg-type]
            terms = components.evaluate_regularizers(inputs)
        if (self._is_multi_view or self._stages) and self.renderer.device.type == "cpu":
            scene = replace(scene, window=self._compute_windows(step))
        correction = components.compute_correction(step.camera_index)
        gradients = self.renderer.compute_gradients(scene, batch, self.loss, poses, correction)
        report = StepReport(self.step + 1, name, gradients.loss, gradients.l1, terms)
        self._unchecked_reports.append(report)
        if not self.renderer.is_asynchronous:
            self._check_losses()
        self._apply_gradients(step, gradients, inputs, poses, hyperparameters)
        return report

    def _compute_windows(self, step: StepContext) -> Tensor:
        # The frustum test is approximate for large Gaussians, so steps on whole images do without it.
        cameras = self._sampler.cameras if self._is_multi_view else []
        camera_index = step.camera_index if cameras and self.schedule.is_masked(self.step) else None
        return compute_windows(step.table, cameras, camera_index, self.step % self.schedule.round_steps)

    def _apply_gradients(
        self,
        step: StepContext,
        gradients: Gradients,
        inputs: RegularizerInputs | None,
        poses: Tensor | None,
        hyperparameters: np.ndarray,
    ) -> None:
        if inputs is not None:
            gradients = add_regularizer_gradients(gradients, inputs)
        if poses is not None:
            self.deformation.backward(poses, gradients, step)
        self._gaussian_optimizer.forward(step, gradients, hyperparameters)
        self.components.update_parameters(step, gradients)

    def _check_losses(self) -> None:
        """After each step on a CPU. On a GPU, only where the host synchronizes anyway."""
        reports, self._unchecked_reports = self._unchecked_reports, []
        for report in reports:
            for name, value in {"the loss": report.loss, **report.terms}.items():
                if not math.isfinite(value):
                    raise FloatingPointError(f"{name} is {value} at step {report.step}, on view {report.view}")

    def _create_generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(int(self.schedule.create_rng(self.step, 2).integers(2**63)))

    def _apply_edit(self, edit: Edit | None) -> None:
        if edit is not None:
            self.table = self.table.apply_edit(edit)

    def _refine_gaussians(self) -> None:
        steps, progress = self.schedule.round_steps, self.progress
        self._check_losses()
        if not self.table.rows.sum().isfinite():
            raise FloatingPointError(
                f"a parameter stopped being finite between steps {self.step - steps} and {self.step}"
            )
        self.free_space.disable_lens_filters(self.table.rows)
        if self.optimizer.opacity_penalty and self.optimizer.opacity_rate and progress > self.model.coarse_until:
            fade_hidden_gaussians(self.table, len(self.schedule.times))
        min_count = (self._coarse_budget if self.deformation.is_coarse_fit else self.budget).coarse_gaussians
        growth = compute_ramp(progress, self.model.coarse_until, FULL_COUNT_PROGRESS)
        limit = int(min_count + (self.budget.gaussians - min_count) * growth)
        round = Round(self.schedule.progress(self.step - steps), progress, steps, limit, self._create_generator())
        seeding_rounds = 0
        if isinstance(self.model, MultiView):
            seeding_rounds = self.model.seeding_rounds * self._is_multi_view
            round = replace(
                round,
                static_limit=int(self.budget.static_fraction * limit),
                split_time_scale=self.model.split_frames / self._timestamp_count,
            )
        if self._stages:
            round = self._stages.limit_growth(round, self.table)
        self._apply_edit(self.densification.edit(self.table, round))
        if seeding_rounds and any(map(round.passes, np.linspace(*SEEDING_PROGRESS_RANGE, seeding_rounds))):
            self._seed_missing_detail(limit)
        self.deformation.update(self.table, round, self.schedule.get_time_range(self.step))

    def _add_stage_seeds(self, stages: HandheldStages) -> None:
        indices = (self._sampler.get_camera_index(view.camera) for view in self._run.capture.train)
        corrections = map(self.components.compute_correction, indices)
        scene = self._get_training_scene()
        self.table = stages.add_seeds(self.table, scene, self.renderer, corrections, self.progress)

    def _seed_missing_detail(self, limit: int) -> None:
        scene, views = self._get_training_scene(), self._sampler.sample_static_views(self.schedule, self.step)
        images = [ResidualImage.from_view(scene, self.renderer, *view) for view in views]
        self.table = insert_seeds(self.table, create_seeds(images), limit)

    def scene(self, quick: bool = False) -> Scene:
        """A copy on the CPU, in the capture's coordinates and time units. `quick` has rougher tracks, for previews."""
        self._check_losses()
        scene = self._get_training_scene().to("cpu")
        with torch.no_grad():
            scene = self.deformation.bake(scene, self.table, quick)
        if self._is_multi_view and not self.capture.has_alpha and scene.tracks is None:
            scene = add_backdrop(scene, self._sampler.detector)
        if self._stages and not quick and not self.capture.has_alpha:
            scene = add_hole_backdrop(scene, self.renderer, self._sampler.cameras)
        scene = self.space.to_source(scene)
        scene = self._presence.apply_windows(scene)
        return scene if quick else replace(scene, setting=choose_viewpoint(scene.setting, [scene]))

    def _describe_identity(self) -> dict[str, Any]:
        """What a state must share with the `Fit` that loads it."""
        identity: dict[str, Any] = {
            "capture": self.capture.fingerprint,
            "capture.content_digest": self.capture.content_digest,
            "background": list(map(float, self.capture.setting.background)),
        }
        identity |= {"seed": self.schedule.seed, "model.has_tracks": isinstance(self.model, Tracked)}
        groups = {group: getattr(self, group) for group in ("model", "optimizer", "densification", "loss")}
        for key, config in (self.components.by_name | groups).items():
            identity |= describe_settings(key, config)
        return identity

    def state_dict(self) -> dict[str, Any]:
        """Only tensors and primitives, and a copy."""
        self._check_losses()
        return {
            "step": self.step,
            "steps": self.steps,
            "anchor": self.schedule.anchor,
            "identity": self._describe_identity(),
            "near_distance": self.free_space.near_distance,
            "table": self.table.state(),
            "components": self.components.state_dict(),
        } | ({"motion_masks": self._stages.get_state()} if self._stages else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a state. If this fit has a larger budget, the rest of the schedule is stretched over it."""
        if self.steps < state["steps"]:
            raise InputError(
                f"steps={self.steps} cannot be cut below the run's budget, state['steps']={state['steps']}"
            )
        identity = self._describe_identity()
        stored = {key: value for key, value in state["identity"].items() if identity.get(key, value) != value}
        if differences := [f"{key} was {value} and is now {identity[key]}" for key, value in stored.items()]:
            raise InputError(f"the state is of another model or capture: {'; '.join(differences)}")
        self.components.load_state_dict(state["components"])
        if self._stages:
            self._stages.set_state(state.get("motion_masks"))
        self.step, steps = state["step"], self.steps
        self.schedule = replace(self.schedule, steps=state["steps"], anchor=tuple(state["anchor"]))
        if steps > state["steps"]:
            self.schedule = self.schedule.extend(self.step, steps)
        self.table = Table.from_state(state["table"], self.renderer.device)
        for name, buffer in self.components.create_buffers(self.table.rows).items():
            self.table.buffers.setdefault(name, buffer)
        self.free_space = FreeSpace.from_capture(self.capture, state["near_distance"])

    def save_checkpoint(self, path: Path | str) -> None:
        """`load_scene` also opens it. An existing file is refused."""
        write_checkpoint({"scene": self.scene().state(), "fit": self.state_dict()}, path)

    def load_checkpoint(self, path: Path | str) -> None:
        """Refuses one of another capture, seed or configuration."""
        contents = read_checkpoint(path)
        if "fit" not in contents:
            raise InputError(f"{path} contains a scene but no training state")
        self.load_state_dict(contents["fit"])

"""Rejects overrides that could have no effect."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fourdgs.errors import InputError
from fourdgs.optimisation.settings import MultiView

from .overrides import get_override_key

if TYPE_CHECKING:
    from fourdgs.optimisation.fit import Fit

UNSUPPORTED_HYDRA_KEYS = {
    "hydra.run": "use output_dir",
    "hydra.sweep": "use output_dir, in which job N writes to the subdirectory N",
    "hydra.output_subdir": "a run writes its config.yaml to output_dir",
    "hydra.job.chdir": "paths are relative to the working directory; use output_dir",
    "hydra.job.name": "the job's name is the task",
    "hydra.job.config": "job N of a sweep writes to the subdirectory N",
    "hydra.mode": "use --multirun",
}
SWEEPER_KEYS = ("hydra/sweeper", "hydra.sweeper")
LAUNCHER_KEYS = ("hydra/launcher", "hydra.launcher")
# In `train`, a key has no effect if the other key is not null.
SUPERSEDING_KEYS = {
    "model.effort": "trainer.max_steps",
    "model.density": "model.max_gaussians",
    "model.density_gain": "model.max_gaussians",
    "model.initial_share": "model.initial_points",
    "callbacks.validation.count": "trainer.val_check_interval",
    "callbacks.checkpoints.count": "callbacks.checkpoints.every_n_steps",
}


def reject_unused_keys(overrides: list[str], reasons: Mapping[str, str]) -> None:
    """Raise `InputError` if an override sets a key of `reasons`, or a key below one."""
    for key in map(get_override_key, overrides):
        for unused_key, reason in reasons.items():
            if key == unused_key or key.startswith((f"{unused_key}.", f"{unused_key}/")):
                raise InputError(f"{key} has no effect: {reason}")


def reject_unused_hydra_keys(task: str, overrides: list[str], is_multirun: bool) -> None:
    keys = SWEEPER_KEYS if task == "train" else SWEEPER_KEYS + LAUNCHER_KEYS  # `train` launches a long clip's parts
    sweep_reasons = {} if is_multirun else dict.fromkeys(keys, "it applies only with --multirun")
    reject_unused_keys(overrides, UNSUPPORTED_HYDRA_KEYS | sweep_reasons)


def reject_unused_training_keys(overrides: list[str], config: dict[str, Any], is_multirun: bool) -> None:
    reasons = {
        key: f"{other_key}={value} replaces it; set {other_key}=null"
        for key, other_key in SUPERSEDING_KEYS.items()
        if (value := _get_value(config, other_key)) is not None
    }
    if _get_value(config, "densification.reset_every") == 0:
        reasons["densification.reset_until"] = "densification.reset_every=0 disables opacity resets"
    if not is_multirun:
        reasons["objective"] = "it applies only with --multirun"
    reject_unused_keys(overrides, reasons)


def reject_keys_unused_by_fit(overrides: list[str], config: dict[str, Any], fit: "Fit") -> None:
    """Reject the keys that the capture or the budget leaves without effect."""
    from fourdgs.optimisation.densification import MIN_RESET_INTERVAL  # imports torch

    reasons = {
        f"corrections.{name}.learning_rate": f"corrections.{name} is disabled for this capture"
        for name in config["corrections"]
        if f"corrections.{name}" not in fit.components.corrections
    }
    if fit.schedule.deformation_config not in (None, fit.model):
        reasons["model.initial_time_scale"] = "with model.guided=true, lifetimes follow from the tracks"
    if isinstance(fit.model, MultiView) and not fit.capture.is_rig:
        reasons |= dict.fromkeys(("model.seeding_rounds", "model.full_image_interval"), "it applies only to a rig")
    if 0 < getattr(fit.densification, "reset_every", 0) * fit.steps < MIN_RESET_INTERVAL:
        reasons["densification.reset_every"] = f"resets must be at least {MIN_RESET_INTERVAL} steps apart"
    reject_unused_keys(overrides, reasons)


def _get_value(node: Any, key: str) -> Any:
    for name in key.split("."):
        node = node.get(name) if isinstance(node, dict) else None
    return node

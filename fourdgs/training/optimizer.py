"""`Fit`'s optimizer in the form that Lightning expects."""

from collections.abc import Callable
from typing import Any

from fourdgs.optimisation.adam import BETA1
from fourdgs.optimisation.fit import Fit, StepReport
from fourdgs.scene import columns

# Named like the keys `optimizer.NAME_rate`.
PARAMETER_COLUMNS = {
    "position": columns.POSITION.start,
    "velocity": columns.VELOCITY.start,
    "color": columns.COLOR.start,
    "sh": columns.COLOR.start + 1,  # the first band
    "scale": columns.LOG_SCALE.start,
    "rotation": columns.QUATERNION.start,
    "opacity": columns.OPACITY_RAW.start,
    "time_center": columns.TIME_CENTER.start,
    "time_scale": columns.TIME_SCALE_RAW.start,
}


class FitOptimizer:
    """Implements Lightning's `Optimizable` protocol. It has no state: the module saves that of `fit`."""

    def __init__(self, fit: Fit) -> None:
        self.fit = fit
        self.defaults: dict[str, Any] = {"betas": (BETA1, fit.optimizer.beta2), "weight_decay": 0.0}
        self.state: dict = {}

    @property
    def param_groups(self) -> tuple[dict[str, Any], ...]:
        """The learning rates of the next step, computed on access. Writing to them has no effect."""
        rates = self.fit.compute_hyperparameters()[0]
        return tuple(
            {"name": name, "params": [], "lr": float(rates[column]), **self.defaults}
            for name, column in PARAMETER_COLUMNS.items()
        )

    def step(self, closure: Callable | None = None) -> StepReport:
        return self.fit.advance()

    def state_dict(self) -> dict:
        return {}

    def load_state_dict(self, state: dict) -> None:
        pass

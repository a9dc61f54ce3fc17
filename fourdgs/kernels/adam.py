"""Adam, with a learning rate and bounds for each column."""

from typing import Any, NamedTuple

from fourdgs.scene.timing import NEVER_FADES

# Adam's epsilon, squared. Inside the running mean it also keeps that clear of slow denormal numbers.
EPS_SQUARED = 1e-30


class AdamHyperparameters(NamedTuple):
    """One value for each column of a row."""

    lr: Any
    min_value: Any
    max_value: Any
    sigmoid_penalty: Any  # the weight of a penalty on sigmoid(value)
    exp_avg_lerp_weight: Any  # the newest gradient's weight in each moving average
    exp_avg_sq_lerp_weight: Any
    static_lr: Any = 0.0  # replaces `lr` in a row that never fades
    weight_decay: Any = 0.0  # decoupled, as in AdamW

    def select_rate(self, time_scale_raw: Any) -> "AdamHyperparameters":
        """The values for a row with this `time_scale_raw`."""
        return self._replace(
            lr=self.lr * (time_scale_raw < NEVER_FADES) + self.static_lr * (time_scale_raw >= NEVER_FADES)
        )


def update(
    value: Any,
    gradient: Any,
    exp_avg: Any,
    exp_avg_sq: Any,
    hyperparameters: AdamHyperparameters,
    has_penalty: bool = True,
) -> tuple[Any, Any, Any]:
    if has_penalty:
        exp_negative = (-value.abs()).exp()
        gradient = gradient + hyperparameters.sigmoid_penalty * exp_negative / ((1 + exp_negative) * (1 + exp_negative))
    exp_avg = exp_avg + hyperparameters.exp_avg_lerp_weight * (gradient - exp_avg)
    exp_avg_sq = exp_avg_sq + hyperparameters.exp_avg_sq_lerp_weight * (gradient * gradient + EPS_SQUARED - exp_avg_sq)
    value = value - hyperparameters.lr * (exp_avg / exp_avg_sq.sqrt() + hyperparameters.weight_decay * value)
    return value.clamp(hyperparameters.min_value, hyperparameters.max_value), exp_avg, exp_avg_sq

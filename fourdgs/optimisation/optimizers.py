"""The optimizers of the Gaussians, and of the components' own parameters."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fourdgs.errors import InputError
from fourdgs.kernels.adam import AdamHyperparameters, update
from fourdgs.kernels.tensor_stepper import add_statistics
from fourdgs.optimisation.adam import get_lerp_weights
from fourdgs.optimisation.components import Component, StepContext
from fourdgs.optimisation.settings import AdamSettings
from fourdgs.render.base import Gradients
from fourdgs.scene.columns import TIME_SCALE_RAW

BUFFER_PREFIX = "optimizer."


@dataclass(frozen=True)
class TorchOptimizerSettings(AdamSettings):
    """`factory(parameters, lr=1)` makes a `torch.optim` optimizer, whose steps are scaled by the learning rates."""

    factory: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beta2 != AdamSettings.beta2:
            raise InputError(f"beta2={self.beta2} does not apply to a torch.optim factory; set the factory's betas")
        try:
            self.factory([torch.zeros(1, 1)], lr=1.0)
        except TypeError as error:
            raise InputError(f"factory must be a torch.optim class or a partial one: {error}") from error


class SelectiveAdam(Component):
    """One kernel, which updates only the visible rows and their densification statistics."""

    is_capturable = True

    def forward(self, step: StepContext, gradients: Gradients, hyperparameters: np.ndarray) -> None:
        table = step.table
        state = table.rows, table.exp_avg, table.exp_avg_sq, table.statistics
        inputs = gradients.rows, gradients.visibility_mask, gradients.grad2d
        step.run.runner.run(step.run.stepper.apply_update, hyperparameters, *state, *inputs)


class TorchOptimizer(Component):
    """Dense: an invisible row has a gradient of zero. State with a value for each parameter lives in the table."""

    def __init__(self, factory: Callable[..., torch.optim.Optimizer]) -> None:
        super().__init__()
        self._factory = factory
        self._shared_state: dict[str, Any] = {}

    def forward(self, step: StepContext, gradients: Gradients, hyperparameters: np.ndarray) -> None:
        table, mask = step.table, gradients.visibility_mask[:, None]
        values = AdamHyperparameters(*torch.from_numpy(hyperparameters).to(table.rows.device, non_blocking=True))
        parameter, sigmoid = table.rows.clone(), table.rows.sigmoid()
        parameter.grad = (gradients.rows + values.sigmoid_penalty * sigmoid * (1 - sigmoid)).where(mask, 0)
        optimizer = self._factory([parameter], lr=1.0)
        state = optimizer.state[parameter]
        state |= self._shared_state
        state |= {
            key.removeprefix(BUFFER_PREFIX): buffer
            for key, buffer in table.buffers.items()
            if key.startswith(BUFFER_PREFIX)
        }
        optimizer.step()
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                table.buffers[BUFFER_PREFIX + key] = value
            else:
                self._shared_state[key] = value
        learning_rate = values.select_rate(table.rows[:, TIME_SCALE_RAW]).lr
        parameter -= values.weight_decay * table.rows * mask
        table.rows.lerp_(parameter, learning_rate).clamp_(values.min_value, values.max_value)
        add_statistics(table.statistics, gradients.grad2d, gradients.visibility_mask)

    def get_extra_state(self) -> dict[str, Any]:
        return self._shared_state

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._shared_state = state


def create_optimizer(settings: AdamSettings) -> SelectiveAdam | TorchOptimizer:
    return TorchOptimizer(settings.factory) if isinstance(settings, TorchOptimizerSettings) else SelectiveAdam()


class ParameterAdam(nn.Module):
    """Adam for one component. Its hyperparameters arrive as a tensor, so that a CUDA graph can replay it."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self._targets = tuple(parameters)
        for index, parameter in enumerate(self._targets):
            self.register_buffer(f"moments_{index}", parameter.new_zeros(2, *parameter.shape))

    @staticmethod
    def compute_numbers(component: Component, step: StepContext) -> list[float]:
        return [component.learning_rate * component.final_decay**step.progress, *get_lerp_weights(step.batch.step)]

    @torch.no_grad()
    def forward(self, numbers: Tensor) -> None:
        """Consume each parameter's gradient."""
        learning_rate, *weights = numbers.unbind()
        hyperparameters = AdamHyperparameters(learning_rate, -torch.inf, torch.inf, 0, *weights)
        for parameter, moments in zip(self._targets, self.buffers(), strict=True):
            if parameter.grad is not None:
                results = update(parameter, parameter.grad, moments[0], moments[1], hyperparameters, has_penalty=False)
                for tensor, result in zip((parameter, *moments), results, strict=True):
                    tensor.copy_(result)
                parameter.grad = None

"""A small network from (rest position, time) to a displacement and rotation. It exists only during training."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fourdgs.kernels.nodes import NODE, OUTPUTS
from fourdgs.optimisation.motion.soap import Soap

# The layers, all square so that one batched optimiser step serves them. The last feature is always 1: the bias.
TIME_IN, TIME_OUT, SPACE, OUTPUT = 0, 1, 2, 6
SPACE_FREQUENCIES = (1.0, 28.0)  # radians a unit
# The activation is silu(gain * x) / gain, which tends to ReLU as the gain rises. ReLU's kinks let each view bend the
# motion along its own line of sight, which it cannot check.
ACTIVATION_GAIN = 7.0


class SavedActivations(NamedTuple):
    """The memory for running the field at K points, and for differentiating that."""

    time_features: Tensor  # [3, W] the inputs of TIME_IN and TIME_OUT, then the output of TIME_IN
    inputs: Tensor  # [5, K, W] of the layers from SPACE on, times the gain
    preactivations: Tensor  # [4, K, W] the outputs of those layers but the last
    outputs: Tensor  # [K, 8] of which the last two are zero


class DeformationNetwork(nn.Module):
    """Differentiated by hand: at this size autograd's bookkeeping would cost more than the arithmetic."""

    weights: Tensor  # [7, W, W] input by output
    fourier_frequencies: Tensor  # [3, W / 2 - 2] the spatial frequencies

    def __init__(self, width: int, time_octaves: int, generator: torch.Generator, device: torch.device) -> None:
        super().__init__()
        weights = (2 * torch.rand(OUTPUT + 1, width, width, generator=generator) - 1) / math.sqrt(width)
        weights[TIME_IN] *= math.sqrt(width / (2 * time_octaves + 2))
        weights[OUTPUT] *= 0.01
        directions = nn.functional.normalize(torch.randn(3, width // 2 - 2, generator=generator), dim=0)
        lengths = torch.tensor(np.geomspace(*SPACE_FREQUENCIES, width // 2 - 2)).float()
        self.register_buffer("weights", weights.to(device))
        self.register_buffer("fourier_frequencies", (directions * lengths).to(device))
        self.gain = ACTIVATION_GAIN
        self.optimizer = Soap(self.weights)
        self._layers = self.weights.unbind()
        self._frequencies = 2.0 ** np.arange(1, time_octaves + 1)
        # The last column of a layer only passes the bias on, and most of the last layer's columns are unused.
        self._is_free, self._fixed = torch.ones_like(self.weights, dtype=torch.bool), torch.zeros_like(self.weights)
        self._is_free[..., -1] = self._is_free[OUTPUT, :, OUTPUTS:] = False
        self._fixed[[TIME_IN, *range(SPACE, OUTPUT)], -1, -1] = 1
        self.restore_fixed_weights()

    def restore_fixed_weights(self) -> None:
        torch.where(self._is_free, self.weights, self._fixed, out=self.weights)

    def allocate_activations(self, canonical_positions: Tensor) -> SavedActivations:
        """For the points at `canonical_positions` [K, 3]."""
        phases, allocate, width = (
            canonical_positions @ self.fourier_frequencies,
            canonical_positions.new_empty,
            self.weights.shape[-1],
        )
        activations = SavedActivations(
            allocate(3, width),
            allocate(OUTPUT - SPACE + 1, len(canonical_positions), width),
            allocate(OUTPUT - SPACE, len(canonical_positions), width),
            allocate(len(canonical_positions), NODE),
        )
        torch.cat(
            [
                canonical_positions.clamp(-4, 4),
                phases.sin(),
                phases.cos(),
                canonical_positions.new_ones(len(canonical_positions), 1),
            ],
            1,
            out=activations.inputs[0],
        ).mul_(self.gain)
        return activations

    def encode_time(self, time: float) -> np.ndarray:
        """[W] the Fourier features of `time`."""
        phases, time_features = time * self._frequencies, np.zeros(self.weights.shape[-1], np.float32)
        time_features[: 1 + 2 * len(phases)] = time, *np.sin(phases), *np.cos(phases)
        time_features[-1] = 1
        return time_features * np.float32(self.gain)

    def forward(self, time_features: Tensor, activations: SavedActivations) -> Tensor:
        """Fill `activations`, and return its outputs."""
        layers, inputs, preactivations = self._layers, activations.inputs.unbind(), activations.preactivations.unbind()
        time_input, time_hidden, time_preactivation = activations.time_features.split(1)
        _activate(torch.mm(time_input.copy_(time_features), layers[TIME_IN], out=time_preactivation), time_hidden)
        torch.addmm(time_hidden @ layers[TIME_OUT], inputs[0], layers[SPACE], out=preactivations[0])
        for index, layer in enumerate(layers[SPACE + 1 : OUTPUT], 1):
            torch.mm(_activate(preactivations[index - 1], inputs[index]), layer, out=preactivations[index])
        _activate(preactivations[-1], inputs[-1])
        return activations.outputs.addmm_(inputs[-1], layers[OUTPUT][:, :NODE], beta=0, alpha=1 / self.gain)

    def sample(self, canonical_positions: Tensor, times: np.ndarray) -> Tensor:
        """[T, K, 8] outputs."""
        activations, all_time_features = (
            self.allocate_activations(canonical_positions),
            torch.from_numpy(np.stack([self.encode_time(time) for time in times])),
        )
        return torch.stack(
            [
                self.forward(time_features, activations).clone()
                for time_features in all_time_features.to(canonical_positions.device)
            ]
        )

    def backward(self, activations: SavedActivations, grad_outputs: Tensor) -> None:
        """Add the gradient of the last `forward` on `activations` to the optimizer's accumulated gradient."""
        layers, inputs, gradient = self._layers, activations.inputs.unbind(), self.optimizer.accumulated_grad
        grad_layers = torch.empty_like(activations.preactivations)
        grad_layer, next_weights = grad_outputs / self.gain, layers[OUTPUT][:, :NODE]
        gradient[OUTPUT, :, :NODE].addmm_(inputs[-1].T, grad_layer)
        for index in reversed(range(len(grad_layers))):
            grad_layer = _backpropagate_activation(
                torch.mm(grad_layer, next_weights.T, out=grad_layers[index]), activations.preactivations[index]
            )
            next_weights = layers[SPACE + index]
        gradient[SPACE:OUTPUT].baddbmm_(activations.inputs[:-1].mT, grad_layers)
        grad_mixed = grad_layer.sum(0)
        grad_time_hidden = _backpropagate_activation(layers[TIME_OUT] @ grad_mixed, activations.time_features[2])
        gradient[:SPACE].addcmul_(
            activations.time_features[:SPACE, :, None], torch.stack([grad_time_hidden, grad_mixed])[:, None]
        )

    def apply_update(self, rate: Tensor) -> None:
        self.optimizer.accumulated_grad.mul_(self._is_free)
        self.optimizer.apply_update(self.weights, rate)
        self.restore_fixed_weights()


def _activate(preactivation: Tensor, out: Tensor) -> Tensor:
    return torch.ops.aten.silu.out(preactivation, out=out)


def _backpropagate_activation(gradient: Tensor, preactivation: Tensor) -> Tensor:
    return torch.ops.aten.silu_backward.grad_input(gradient, preactivation, grad_input=gradient)

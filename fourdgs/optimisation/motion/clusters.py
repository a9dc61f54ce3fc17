"""Rigid clusters during training: nodes that the deformation network moves, each with the Gaussians nearest it."""

from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import pad

from fourdgs.kernels.nodes import CHARBONNIER_EPS, MOTION_THRESHOLD, NODE, OUTPUTS, compute_local_edge
from fourdgs.kernels.runner import Runner
from fourdgs.kernels.stepper import Nodes, Stepper
from fourdgs.optimisation.densification import Round
from fourdgs.optimisation.motion.field import DeformationNetwork, SavedActivations
from fourdgs.optimisation.motion.graph import TimeRange, choose_nodes, link_nodes
from fourdgs.optimisation.motion.soap import ACCUMULATION_STEPS
from fourdgs.optimisation.settings import Tracked
from fourdgs.render.base import Gradients
from fourdgs.scene import Scene

COARSE_NODES = 384
GRAPH_FIELDS = "output_ema", "edge_index", "edge_state"


class RigidClusters:
    def __init__(self, model: Tracked, generator: torch.Generator, stepper: Stepper, runner: Runner) -> None:
        # With gsplat the network stays on the CPU, apart from the Gaussians.
        self._runner = runner if runner.device == stepper.device else Runner(stepper.device)
        self.model, self._stepper, self._device = model, stepper, stepper.device
        self.field = DeformationNetwork(model.field_width, model.time_octaves, generator, self._device)
        self._gaussian_poses = torch.empty(0, NODE, device=self._device)
        self._set_graph(
            torch.empty(0, 3), torch.empty(0, NODE), torch.empty(0, 2, dtype=torch.int64), torch.empty(0, NODE)
        )

    def __len__(self) -> int:
        return len(self._canonical_positions)

    def _set_graph(self, canonical_positions: Tensor, *graph_tensors: Tensor) -> None:
        self._canonical_positions, *copies = (
            tensor.to(self._device, copy=True) for tensor in (canonical_positions, *graph_tensors)
        )
        self._activations = self.field.allocate_activations(self._canonical_positions)
        self._nodes = Nodes(pad(self._canonical_positions, (0, NODE - 3)), self._activations.outputs, *copies)
        self._poses = torch.empty_like(self._activations.outputs)

    def rebuild_graph(self, scene: Scene, round: Round, time_range: TimeRange) -> Tensor | None:
        """Update nodes and edges to match the Gaussians, and return each Gaussian's node [N] if it may have changed."""
        model, canonical_positions = self.model, self._canonical_positions
        if round.end < model.still_until * model.coarse_until or (self and round.end > model.rebind_until):
            return None
        if not self or round.start < model.coarse_until:
            count = model.clusters if round.end >= model.coarse_until else min(model.clusters, COARSE_NODES)
            canonical_positions = choose_nodes(self.field, scene, count, time_range, round.generator)
        self._set_graph(canonical_positions, *link_nodes(self.field, canonical_positions, time_range))
        nearest = KDTree(canonical_positions[: model.clusters].cpu().numpy()).query(
            scene.position.cpu().numpy(), workers=torch.get_num_threads()
        )
        return torch.from_numpy(nearest[1]).to(scene.rows.device)

    def sample(self, times: np.ndarray) -> Tensor:
        """[T, K, 8] dual quaternions, on the CPU."""
        outputs = self.field.sample(self._canonical_positions, times)
        poses = torch.empty_like(outputs)
        self._stepper.pose_nodes(outputs.flatten(0, 1), self._nodes.canonical_positions, poses.flatten(0, 1))
        return poses.cpu()

    def compute_transforms(self, node_indices: Tensor, time: float) -> Tensor:
        """Dual quaternions [N, 8] for `node_indices` [N]. Overwrites the last result and its saved activations."""
        if len(self._gaussian_poses) != len(node_indices):
            self._gaussian_poses = self._poses.new_empty(len(node_indices), NODE)
        outputs = self._poses, self._gaussian_poses
        self._runner.run(
            self._run_forward,
            self.field.encode_time(time),
            node_indices.to(self._device),
            *outputs,
            self._nodes.canonical_positions,
            *self._activations,
        )
        return self._gaussian_poses.to(node_indices.device)

    def _run_forward(
        self,
        time_features: Tensor,
        node_indices: Tensor,
        poses: Tensor,
        gaussian_poses: Tensor,
        canonical_positions: Tensor,
        *activations: Tensor,
    ) -> None:
        self._stepper.pose_nodes(
            self.field.forward(time_features, SavedActivations(*activations)), canonical_positions, poses
        )
        torch.index_select(poses, 0, node_indices, out=gaussian_poses)

    def backward_and_step(self, gradients: Gradients, node_indices: Tensor, step: int, rate: float) -> None:
        assert gradients.poses is not None
        penalties = np.array(
            [self.model.rigidity / len(self._nodes.edge_index), self.model.stillness / len(self)], np.float32
        )
        inputs = (tensor.to(self._device) for tensor in (node_indices, gradients.visibility_mask, gradients.poses))
        self._runner.run(self._run_backward, penalties, *inputs, *self._nodes, *self._activations)
        if step % ACCUMULATION_STEPS == 0:
            self._runner.run(self.field.apply_update, np.array([self.field.optimizer.prepare_step(rate)], np.float32))

    def _run_backward(
        self, penalties: Tensor, node_indices: Tensor, visibility_mask: Tensor, grad_poses: Tensor, *_: Tensor
    ) -> None:
        grad_outputs = torch.zeros_like(self._poses)
        self._stepper.differentiate_nodes(
            penalties, self._nodes, node_indices, visibility_mask, grad_poses, grad_outputs
        )
        self.field.backward(self._activations, grad_outputs)

    def compute_penalties(self) -> dict[str, Tensor]:
        """The values whose gradients `differentiate_nodes` adds, at the last `compute_transforms`."""
        positions, outputs, output_ema, edge_index, edge_state = self._nodes
        ends = (tensor[index].unbind(1) for index in edge_index.T for tensor in (outputs, positions))
        residuals = torch.stack(compute_local_edge(*ends), 1) - edge_state[:, :3]
        rigidity = edge_state[:, 3] * (residuals.square().sum(1) + CHARBONNIER_EPS**2).sqrt()
        stillness = (outputs - output_ema)[:, :OUTPUTS].norm(dim=1) / (1 + output_ema[:, OUTPUTS] / MOTION_THRESHOLD)
        return {"rigidity": self.model.rigidity * rigidity.mean(), "stillness": self.model.stillness * stillness.mean()}

    def state(self) -> dict[str, Any]:
        field = {name: tensor.clone() for name, tensor in self.field.state_dict().items()}
        graph = {
            "canonical_positions": self._canonical_positions,
            **{name: getattr(self._nodes, name) for name in GRAPH_FIELDS},
        }
        copies = {name: tensor.clone() for name, tensor in graph.items()}
        return {"field": field, "activation_gain": self.field.gain, **copies}

    def load_state(self, state: dict[str, Any]) -> None:
        self.field.load_state_dict(state["field"])
        self.field.gain = state["activation_gain"]
        self.field.restore_fixed_weights()
        self._set_graph(state["canonical_positions"], *(state[name].contiguous() for name in GRAPH_FIELDS))

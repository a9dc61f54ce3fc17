"""Unit tests of the optimization components, each against a reference computation."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import create_random_scene
from torch.nn.functional import pad

from fourdgs import AdamSettings, GradientDensification, InputError, Linear, Scene, Tracked, Tracks
from fourdgs.formats.migrations import RELU_GAIN
from fourdgs.geometry import harmonics, quaternions
from fourdgs.kernels import nodes
from fourdgs.kernels.cpu.stepper import CpuStepper
from fourdgs.kernels.stepper import Nodes
from fourdgs.kernels.tensor_stepper import TensorStepper
from fourdgs.optimisation import adam
from fourdgs.optimisation.densification import MIN_GAUSSIAN_COUNT, Round
from fourdgs.optimisation.motion.baking import bake
from fourdgs.optimisation.motion.field import ACTIVATION_GAIN, OUTPUT, SPACE, TIME_IN, TIME_OUT, DeformationNetwork
from fourdgs.optimisation.motion.keyframes import choose_keyframes
from fourdgs.optimisation.optimizers import TorchOptimizerSettings
from fourdgs.optimisation.schedule import Schedule
from fourdgs.optimisation.sh_quantization import quantize_sh_band
from fourdgs.optimisation.table import Table
from fourdgs.optimisation.velocity_smoothing import align_velocities, sample_grid
from fourdgs.scene import columns


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("stepper", [CpuStepper(), TensorStepper()], ids=["kernel", "tensors"])
def test_adam_matches_torch_on_visible_rows(stepper):
    table, generator = Table.from_rows(create_random_scene().rows), create_generator()
    initial_rows, visibility_mask = table.rows.clone(), torch.arange(40) % 2 == 0
    expected = initial_rows[:, columns.QUATERNION].clone().requires_grad_()
    optimizer = torch.optim.Adam([expected], AdamSettings.rotation_rate, (0.9, AdamSettings.beta2), eps=1e-15)
    for step in range(5):
        gradient = 1e-5 * torch.randn(40, 64, generator=generator)
        hyperparameters = adam.compute_hyperparameters(AdamSettings(opacity_penalty=0), Linear(), 40, step, 0.0, 0.01)
        state = table.rows, table.exp_avg, table.exp_avg_sq, table.statistics
        stepper.apply_update(
            torch.from_numpy(hyperparameters), *state, gradient, visibility_mask, torch.full((40,), 3.0)
        )
        expected.grad = gradient[:, columns.QUATERNION]
        optimizer.step()
    assert torch.allclose(table.rows[visibility_mask, columns.QUATERNION], expected[visibility_mask], atol=1e-5)
    assert torch.equal(table.rows[~visibility_mask], initial_rows[~visibility_mask])
    assert torch.equal(Scene(table.rows, 3).sh, Scene(initial_rows, 3).sh)
    assert table.mean_grad2d.tolist() == [3, 0] * 20
    assert Scene(table.rows).color.min() >= 0 and Scene(table.rows).color.max() <= 1


@pytest.mark.parametrize("stepper", [CpuStepper(), TensorStepper()], ids=["kernel", "tensors"])
def test_sh_decay_grows_with_the_band_and_spares_other_columns(stepper):
    table, visibility_mask = Table.from_rows(create_random_scene().rows), torch.arange(40) % 2 == 0
    expected, settings = Scene(table.rows.clone(), 3), AdamSettings(opacity_penalty=0)
    expected.color.clamp_(0, 1)
    table.rows.copy_(expected.rows)
    hyperparameters = adam.compute_hyperparameters(settings, Linear(sh_decay=5), 40, 0, 0.6, None)
    state = table.rows, table.exp_avg, table.exp_avg_sq, table.statistics
    stepper.apply_update(
        torch.from_numpy(hyperparameters), *state, torch.zeros(40, 64), visibility_mask, torch.ones(40)
    )
    bands = torch.tensor([1] * 3 + [2] * 5 + [3] * 7)
    expected.sh[visibility_mask] *= 1 - 5 * settings.sh_rate * bands**2
    assert torch.allclose(table.rows, expected.rows, atol=1e-7)


def test_beta2_is_refused_with_a_torch_optimizer():
    with pytest.raises(InputError, match=r"beta2=0\.9 does not apply"):
        TorchOptimizerSettings(beta2=0.9, factory=torch.optim.Adam)


def create_indexed_table(gaussian_count=200):
    """Return a table whose Adam moments and node indices encode each Gaussian's row index."""
    row_indices = torch.arange(gaussian_count)
    moments = row_indices[:, None].float().expand(gaussian_count, 64)
    table = Table(
        create_random_scene(gaussian_count).rows, moments + 1, moments + 2, torch.ones(gaussian_count, 2), row_indices
    )
    Scene(table.rows).opacity_raw.zero_()
    return table


def test_densification_reindexes_optimizer_state():
    table = create_indexed_table()
    scene = Scene(table.rows)
    scene.opacity_raw[:10] = -9
    scene.log_scale[190:] = -7
    table.statistics[:, 0] = torch.arange(200) * 1e-3
    edit = GradientDensification().edit(table, Round(0.2, 0.21, 20, 210, create_generator()))
    edited_table = table.apply_edit(edit)
    assert edited_table.node_indices.bincount().tolist() == [0] * 10 + [1] * 170 + [2] * 20
    assert torch.equal(edit.fresh, edited_table.node_indices >= 180)
    assert torch.equal(edited_table.exp_avg[:, 5], (edited_table.node_indices + 1.0) * ~edit.fresh)
    assert (
        torch.equal(edited_table.exp_avg_sq[:, 5], edited_table.node_indices + 2.0)
        and not edited_table.statistics.any()
    )
    changed_mask = edited_table.rows != table.rows[edited_table.node_indices]
    # The small Gaussians, from index 190, are cloned instead of split.
    assert torch.equal(changed_mask.any(1), (edited_table.node_indices >= 180) & (edited_table.node_indices < 190))
    assert not changed_mask[:, columns.OPACITY_RAW.start :].any()


def test_pruning_keeps_the_minimum_gaussian_count():
    table = create_indexed_table()
    Scene(table.rows).opacity_raw.fill_(-20)
    edit = GradientDensification().edit(table, Round(0.2, 0.21, 20, 0, create_generator()))
    assert len(edit.rows) == MIN_GAUSSIAN_COUNT


@pytest.mark.parametrize(("steps_per_round", "expected_reset_count"), [(100, 3), (20, 0)])
def test_opacity_reset_requires_enough_recovery_steps(steps_per_round, expected_reset_count):
    strategy, table = GradientDensification(reset_every=0.15, reset_until=0.55), create_indexed_table()
    edits = (
        strategy.edit(
            table, Round(round_index / 100, (round_index + 1) / 100, steps_per_round, 200, create_generator())
        )
        for round_index in range(100)
    )
    assert sum(bool(Scene(edit.rows).opacity_raw.max() < 0) for edit in edits if edit) == expected_reset_count


def test_each_epoch_permutes_all_views_and_tracked_schedule_starts_mid_clip():
    times = np.linspace(0, 1, 50)
    epochs = np.reshape([Schedule(Linear(), None, times, 1, 100).get_view_index(step) for step in range(100)], (2, 50))
    assert (np.sort(epochs) == np.arange(50)).all() and (epochs[0] != epochs[1]).any()
    view_indices = [Schedule(Tracked(), Tracked(), times, 1, 2000).get_view_index(step) for step in range(2000)]
    assert set(view_indices[:50]) <= set(range(20, 30)) and sorted(view_indices[-50:]) == list(range(50))


@pytest.mark.parametrize(
    ("gain", "activation"),
    [(ACTIVATION_GAIN, lambda values: values * (ACTIVATION_GAIN * values).sigmoid()), (RELU_GAIN, torch.relu)],
    ids=["default", "migrated"],
)
def test_deformation_network_backward_matches_autograd(gain, activation):
    network = DeformationNetwork(32, 3, create_generator(), torch.device("cpu"))
    network.gain = gain
    saved_activations = network.allocate_activations(torch.randn(16, 3, generator=create_generator()))
    grad_outputs = pad(torch.randn(16, 6, generator=create_generator(1)), (0, 2))
    time_encoding, weights = torch.from_numpy(network.encode_time(0.3))[None], network.weights.clone().requires_grad_()
    outputs = network.forward(time_encoding[0], saved_activations)
    network.backward(saved_activations, grad_outputs)

    hidden = activation(
        saved_activations.inputs[0] / gain @ weights[SPACE]
        + activation(time_encoding / gain @ weights[TIME_IN]) @ weights[TIME_OUT]
    )
    for layer_index in range(SPACE + 1, OUTPUT):
        hidden = activation(hidden @ weights[layer_index])
    expected = pad(hidden @ weights[OUTPUT, :, :6], (0, 2))
    assert torch.allclose(outputs, expected, atol=1e-6)
    expected_gradient = torch.autograd.grad((expected * grad_outputs).sum(), weights)[0]
    assert torch.allclose(network.optimizer.accumulated_grad[..., :-1], expected_gradient[..., :-1], atol=1e-5)


def test_node_transform_and_penalty_gradients_match_autograd():
    generator, stepper = create_generator(), CpuStepper()
    outputs, canonical_positions, output_ema, edge_state = (torch.randn(16, 8, generator=generator) for _ in range(4))
    edge_index = torch.stack([torch.arange(16), torch.arange(16).roll(3)], 1)
    edge_state, output_ema = edge_state.abs(), output_ema.abs()
    transforms, grad_outputs = torch.zeros(2, 16, 8)
    stepper.pose_nodes(outputs, canonical_positions, transforms)
    wxyz, translation = quaternions.split_pose(transforms)
    assert torch.allclose(
        quaternions.rotate(wxyz, canonical_positions[:, :3]) + translation,
        (canonical_positions + outputs)[:, :3],
        atol=1e-5,
    )

    node_indices = torch.arange(40) % 16
    visibility_mask = torch.arange(40) % 3 > 0
    grad_transforms = torch.randn(40, 8, generator=generator)
    leaf_outputs = outputs.clone().requires_grad_()
    edge_vectors = torch.stack(
        nodes.compute_local_edge(
            *(
                tensor[endpoint_indices].unbind(1)
                for endpoint_indices in edge_index.T
                for tensor in (leaf_outputs, canonical_positions)
            )
        ),
        1,
    )
    arap_residual = (edge_vectors - edge_state[:, :3]).norm(dim=1) * edge_state[:, 3]
    ema_deviation = (leaf_outputs - output_ema)[:, :6].norm(dim=1) / (1 + output_ema[:, 6] / nodes.MOTION_THRESHOLD)
    gaussian_transforms = torch.stack(nodes.compute_pose(leaf_outputs.unbind(1), canonical_positions.unbind(1)), 1)[
        node_indices
    ]
    (
        (gaussian_transforms * grad_transforms)[visibility_mask].sum()
        + 0.7 * arap_residual.sum()
        + 2 * ema_deviation.sum()
    ).backward()
    graph = Nodes(canonical_positions, outputs, output_ema, edge_index, edge_state)
    stepper.differentiate_nodes(
        torch.tensor([0.7, 2]), graph, node_indices, visibility_mask, grad_transforms, grad_outputs
    )
    assert torch.allclose(grad_outputs, leaf_outputs.grad, atol=1e-4)


TIMES = torch.linspace(0, 1, 101, dtype=torch.float64)


def test_keyframes_are_selected_at_trajectory_breakpoints():
    height = torch.stack([0 * TIMES, TIMES, (TIMES - 0.3).abs()]).float()
    wxyz = torch.tensor(quaternions.IDENTITY).expand(3, 101, 4)
    tracks = choose_keyframes(TIMES, wxyz, height[..., None].expand(3, 101, 3), *torch.ones(2, 3), 1e-4, 100)
    assert [track[0].tolist() for track in tracks] == [[0], [0, 1], [0, pytest.approx(0.3), 1]]


@settings(derandomize=True, max_examples=10, deadline=None)
@given(st.integers(0, 1000), st.integers(60, 200))
def test_baking_preserves_trajectories_within_max_keyframes(seed, max_keyframes):
    amplitude, phase = torch.randn(2, 4, 1, 7, generator=create_generator(seed))
    sinusoids = (
        0.2 * amplitude * torch.sin(4 * TIMES.float()[:, None] * torch.tensor([0, 1, 1, 1])[:, None, None] + phase)
    )
    wxyz = torch.nn.functional.normalize(sinusoids[..., :4] + torch.tensor(quaternions.IDENTITY), dim=-1)
    scene, node_indices = create_random_scene(seed=seed), torch.arange(40) % 4
    baked = bake(scene, node_indices, TIMES, quaternions.join_pose(wxyz, sinusoids[..., 4:]), 1e-5, max_keyframes)
    dense_tracks = Tracks.from_keyframes([(TIMES, *track) for track in zip(wxyz, sinusoids[..., 4:], strict=True)])
    assert (
        len(baked.tracks) == 3 and len(baked.tracks.times) <= max_keyframes and torch.equal(baked.cluster, node_indices)
    )
    for time in (0, 0.373, 1):
        actual = baked.evaluate_at_time(time)
        expected = replace(scene, cluster=node_indices + 1, tracks=dense_tracks).evaluate_at_time(time)
        assert (actual.position - expected.position).abs().max() < 0.03
        assert (actual.quaternion - expected.quaternion).abs().max() < 0.03


def test_sh_quantization_yields_byte_codes_with_less_error_than_nearest_rounding():
    scene = create_random_scene(500)
    scene.color.fill_(0.5)
    directions = torch.nn.functional.normalize(torch.randn(200, 3, generator=create_generator()), dim=1)
    directions[:, 2].abs_()
    basis, original = torch.stack(harmonics.evaluate_basis(*directions.T)), scene.clone()
    for band in (3, 2, 1):
        quantize_sh_band(scene, band, directions.numpy())
    codes = (scene.sh + harmonics.SH_LIMIT) / harmonics.SH_STEP
    assert (codes - codes.round()).abs().max() < 1e-3
    nearest_rounded = ((original.sh / harmonics.SH_STEP).floor() + 0.5) * harmonics.SH_STEP
    error = (scene.sh - original.sh) @ basis + (scene.color - original.color)[..., None]
    assert error.square().mean() < 0.7 * ((nearest_rounded - original.sh) @ basis).square().mean()


def test_velocity_smoothing_updates_neighbors_but_not_isolated_gaussians():
    scene = create_random_scene(50)
    scene.position.zero_()
    scene.time_center.zero_()
    scene.position[0] = 5
    initial_velocity = scene.velocity.clone()
    align_velocities(torch.from_numpy(sample_grid(0.01, create_generator())), scene.rows)
    update_norms = (scene.velocity - initial_velocity).norm(dim=1)
    assert update_norms[0] < 1e-6 and torch.allclose(update_norms[1:], torch.tensor(0.01), atol=1e-5)
    assert scene.velocity[1:].std(0).lt(initial_velocity[1:].std(0)).all()


@pytest.mark.parametrize(
    ("config_class", "key", "value"),
    [(Linear, "sh_degree", 4), (Linear, "coarse_until", 2), (Tracked, "clusters", 0), (AdamSettings, "sh_rate", -1)],
)
def test_invalid_setting_error_names_the_key(config_class, key, value):
    with pytest.raises(InputError, match=key):
        config_class(**{key: value})

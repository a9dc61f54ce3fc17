"""Small end-to-end training runs through the Python API."""

import io
from dataclasses import fields, replace

import pytest
import torch
from synthetic import create_random_scene, create_skewed_camera

from fourdgs import (
    AdamSettings,
    DataOptions,
    Fit,
    GradientDensification,
    InputError,
    Linear,
    Tracked,
    create_renderer,
    evaluate,
    load_capture,
    read_4dgs,
    read_checkpoint,
    write_4dgs,
)
from fourdgs.formats import migrations
from fourdgs.losses import PhotometricLoss
from fourdgs.optimisation.models import get_default_model

SMALL_MODEL_OPTIONS = {"max_gaussians": 1500, "initial_points": 300}
MODELS = [Linear(**SMALL_MODEL_OPTIONS), Tracked(**SMALL_MODEL_OPTIONS, clusters=64, field_width=32)]


@pytest.fixture(scope="module")
def capture():
    return load_capture(DataOptions(demo_width=48, demo_frames=40))


def train_to_completion(fit):
    while fit.step < fit.steps:
        fit.advance()
    return fit


def compute_validation_psnr(scene, capture):
    return evaluate(scene, capture, capture.val, create_renderer("cpu"))["psnr"]


@pytest.mark.parametrize(
    "renderer", ["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("gsplat", "gsplat_fused", "cuda"))]
)
@pytest.mark.parametrize("model", MODELS, ids=["linear", "tracks"])
def test_training_improves_psnr_and_export_preserves_it(capture, model, renderer, tmp_path):
    fit = Fit(capture, 800, model=model, renderer=create_renderer(renderer))
    initial_psnr = compute_validation_psnr(fit.scene(), capture)
    scene = train_to_completion(fit).scene()
    report = write_4dgs(scene, tmp_path / "scene.4dgs")
    assert compute_validation_psnr(scene, capture) > initial_psnr + 4 and 300 < len(scene) <= 1500
    assert compute_validation_psnr(read_4dgs(tmp_path / "scene.4dgs"), capture) == pytest.approx(
        compute_validation_psnr(scene, capture), abs=0.05
    )
    assert report["clipped_rgb"] == report["clipped_sh"] == 0
    assert (scene.tracks is not None) == isinstance(model, Tracked)


@pytest.mark.parametrize(("steps", "min_psnr_gain"), [(1, 0.02), (25, 0.2), (100, 0.5)])
@pytest.mark.parametrize("model", MODELS, ids=["linear", "tracks"])
def test_short_runs_improve_psnr(capture, model, steps, min_psnr_gain):
    """The time scale clamp that ends the coarse stage also raises PSNR, so compare with a run at zero rates."""
    zero_rates = AdamSettings(**{field.name: 0 for field in fields(AdamSettings) if field.name.endswith("_rate")})
    fit, frozen_fit = Fit(capture, steps, model=model), Fit(capture, steps, model=model, optimizer=zero_rates)
    initial_psnr = compute_validation_psnr(fit.scene(), capture)
    frozen_psnr = compute_validation_psnr(train_to_completion(frozen_fit).scene(), capture)
    trained_psnr = compute_validation_psnr(train_to_completion(fit).scene(), capture)
    assert trained_psnr > max(initial_psnr, frozen_psnr) + min_psnr_gain


@pytest.mark.parametrize("checkpoint_step", [0, 47, 130, 290])
@pytest.mark.parametrize("model", MODELS, ids=["linear", "tracks"])
def test_resume_is_bit_exact_and_scene_has_no_side_effects(capture, model, checkpoint_step):
    uninterrupted, buffer = Fit(capture, 300, model=model), io.BytesIO()
    for _ in range(checkpoint_step):
        uninterrupted.advance()
    torch.save(uninterrupted.state_dict(), buffer)
    uninterrupted.scene()
    resumed = Fit(capture, 300, model=model)
    resumed.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    assert torch.equal(train_to_completion(resumed).scene().rows, train_to_completion(uninterrupted).scene().rows)


def restore_version_2_keys(node):
    old_keys = {new: old for old, new in migrations._VERSION_3_KEYS.items()}
    if not isinstance(node, dict):
        return node
    return {old_keys.get(key, key): restore_version_2_keys(value) for key, value in node.items()}


def test_version_1_checkpoint_resumes_with_identical_deformation(capture, tmp_path, monkeypatch):
    """Version 1 had ReLU, no accumulated gradient, a ninth running mean, and arbitrary weights in the bias column."""
    monkeypatch.setattr("fourdgs.optimisation.motion.field.ACTIVATION_GAIN", migrations.RELU_GAIN)
    fit = Fit(capture, 300, model=MODELS[1])
    for _ in range(131):
        fit.advance()
    state = fit.state_dict()
    state |= {"motion": state.pop("components")["deformation"]["module"]["_extra_state"], "tracked": True}
    state = restore_version_2_keys({key: value for key, value in state.items() if key != "identity"})
    del state["motion"]["activation_gain"]
    monkeypatch.undo()
    network_state, output_ema = state["motion"]["field"], state["motion"]["usual"]
    assert not network_state.pop("optimizer.pending").any()
    network_state["weights"][..., -1] = 0.3
    state["motion"]["usual"] = torch.cat([output_ema[:, :6], torch.zeros(len(output_ema), 2), output_ema[:, 6:7]], 1)
    torch.save({"format_version": 1, "fit": state}, tmp_path / "old.ckpt")
    resumed = Fit(capture, 300, model=MODELS[1])
    resumed.load_state_dict(read_checkpoint(tmp_path / "old.ckpt")["fit"])
    assert torch.equal(train_to_completion(resumed).scene().rows, train_to_completion(fit).scene().rows)


def test_extending_a_finished_fit_improves_psnr(capture):
    short_fit = train_to_completion(Fit(capture, 300, model=MODELS[1]))
    extended_fit = Fit(capture, 1200, model=MODELS[1])
    extended_fit.load_state_dict(short_fit.state_dict())
    assert (
        compute_validation_psnr(train_to_completion(extended_fit).scene(), capture)
        > compute_validation_psnr(short_fit.scene(), capture) + 0.5
    )


def test_velocity_is_recovered_from_multiple_timestamps(capture):
    ground_truth, renderer = (
        replace(create_random_scene(12, sh_degree=0), setting=capture.setting),
        create_renderer("cpu"),
    )
    ground_truth.velocity.copy_(torch.tensor([0.0, 0.0, 0.5]))
    ground_truth.time_center.fill_(0.5)
    ground_truth.time_scale_raw.fill_(1)
    initial = ground_truth.clone()
    initial.velocity.zero_()
    model = Linear(sh_degree=0, random_background_until=0)
    fit = Fit(capture, 400, model=model, densification=GradientDensification(end=0), initial=initial)
    for step in range(400):
        camera, time = create_skewed_camera(position=[(4, 0, 1), (0, 4, 1), (-3, -3, 1)][step % 3]), step % 5 / 4
        fit.train_on(camera, time, renderer.render(ground_truth, camera, time))
    assert (fit.scene().velocity - ground_truth.velocity).norm(dim=1).median() < 0.05


def test_non_finite_loss_error_names_step_and_view(capture):
    fit = Fit(capture, 10, model=MODELS[0], loss=lambda prediction, target, step: prediction.mean() / (2 - step))
    fit.advance(), fit.advance()
    expected_rows = fit.table.rows.clone()
    with pytest.raises(
        FloatingPointError, match=f"step 3, on view {capture.train[fit.schedule.get_view_index(2)].name}"
    ):
        fit.advance()
    assert torch.equal(fit.table.rows, expected_rows)


def test_mismatched_state_dict_and_image_size_raise_input_error(capture):
    linear_fit, tracked_fit = (Fit(capture, 10, model=model) for model in MODELS)
    with pytest.raises(InputError, match="another model"):
        linear_fit.load_state_dict(tracked_fit.state_dict())
    with pytest.raises(InputError, match="53x41"):
        linear_fit.train_on(create_skewed_camera(), 0.5, torch.zeros(8, 8, 3))


def test_default_model_is_tracked_only_for_monocular_captures(capture):
    assert isinstance(get_default_model(capture), Tracked)
    assert not isinstance(get_default_model(replace(capture, is_rig=True)), Tracked)


def test_smoke_config_reaches_l1_threshold_on_real_images(test_data):
    capture = load_capture(DataOptions(str(test_data / "dnerf/bouncingballs"), downscale=25, stride=25))
    adam_settings = AdamSettings(position_rate=0.005, color_rate=0.025, velocity_rate=0.01)
    model = Linear(initial_points=256, sh_degree=0)
    loss, densification = PhotometricLoss(l2_weight=2), GradientDensification(end=0)
    fit = Fit(capture, 120, model=model, optimizer=adam_settings, loss=loss, densification=densification)
    assert (len(capture.train), capture.train[0].camera.width) == (6, 32)
    assert evaluate(train_to_completion(fit).scene(), capture, capture.train, fit.renderer)["l1"] < 0.0338

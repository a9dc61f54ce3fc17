"""A resumed run keeps its stored values when its experiment file has changed."""

import shutil

import pytest
from command_line import assert_same_result, read_json, run_cli
from fourdgs.tasks.runner.stored_config import restore_stored_config

from fourdgs.training.json_files import write_json

ORIGINAL_EXPERIMENT = """# @package _global_
defaults:
  - override /model: linear
  - override /corrections: color
model:
  initial_points: 300
optimizer:
  color_rate: 0.02
"""
CHANGED_EXPERIMENT = """# @package _global_
defaults:
  - override /model: tracks
  - override /densification: mcmc
  - override /corrections: pose
  - override /constraints: none
seed: 3
loss:
  l2_weight: 0.0
optimizer:
  color_rate: 0.001
"""
RESUME_ARGUMENTS = ("train", "--config-dir", "conf", "resume=latest", "output_dir=run")


@pytest.fixture
def original_arguments(capture_directory, tmp_path):
    """Train `original`, copy it to `run` without its last checkpoint, and change the experiment file."""
    experiment_path = tmp_path / "conf/experiment/custom.yaml"
    experiment_path.parent.mkdir(parents=True)
    experiment_path.write_text(ORIGINAL_EXPERIMENT)
    arguments = ("train", "--config-dir", "conf", f"data.path={capture_directory}", "experiment=custom")
    arguments += ("trainer.max_steps=20", "callbacks=minimal", "logger=none")
    assert run_cli(*arguments, "output_dir=original") == 0
    shutil.copytree(tmp_path / "original", tmp_path / "run")
    (tmp_path / "run/checkpoints/step_000020.ckpt").unlink()
    experiment_path.write_text(CHANGED_EXPERIMENT)
    return arguments


def test_resume_and_branch_ignore_a_changed_experiment(original_arguments, tmp_path):
    assert run_cli(*RESUME_ARGUMENTS) == 0
    assert_same_result(tmp_path / "run", tmp_path / "original")
    assert read_json(tmp_path / "run/run.json")["config"]["optimizer"]["color_rate"] == 0.02
    assert run_cli(*original_arguments, "resume=original/checkpoints/step_000012.ckpt", "output_dir=branch") == 0
    assert_same_result(tmp_path / "branch", tmp_path / "original")


@pytest.mark.usefixtures("original_arguments")
def test_a_new_override_is_still_compared(run_expecting_error):
    for override, expected in {
        "optimizer.color_rate=0.001": "optimizer.color_rate was 0.02 and is now 0.001",
        "model.initial_points=400": "model.initial_points was 300 and is now 400",
        "constraints=none": "constraints had ['velocity_smoothing', 'sh_quantization'] and now has []",
        "corrections.pose.learning_rate=0.1": "corrections had ['color'] and now has ['color', 'pose']",
    }.items():
        assert run_expecting_error(*RESUME_ARGUMENTS, override).endswith(f".ckpt: {expected}")
    assert "model.effort was 1.2 and is now 0.8" in run_expecting_error(
        *RESUME_ARGUMENTS, "experiment=fast", "model=linear"
    )


def test_a_stored_config_cannot_select_code(tmp_path):
    outside_node = {"_target_": "plugin.Component"}
    stored = {
        "seed": [outside_node],
        "data": {"layout": "plugin.read", "stride": 2, "fps": outside_node},
        "loss": outside_node,
        "corrections": {},
        "regularizers": {"plugin": outside_node},
        "constraints": {},
    }
    write_json({"overrides": [], "config": stored}, tmp_path / "run/run.json")
    data = {"layout": "auto", "stride": 1, "fps": None}
    config = {"resume": "latest", "output_dir": "run", "seed": 0, "data": data, "regularizers": {}}
    config["loss"] = {"_target_": "fourdgs.losses.PhotometricLoss"}
    assert restore_stored_config(config, []) == config | {"data": data | {"stride": 2}}


def test_a_config_without_component_groups_keeps_the_implicit_components(tmp_path):
    write_json({"overrides": [], "config": {"seed": 0}}, tmp_path / "run/run.json")
    config = restore_stored_config({"resume": "latest", "output_dir": "run", "corrections": {}, "constraints": {}}, [])
    assert list(config["constraints"]) == ["velocity_smoothing", "sh_quantization"]
    assert config["corrections"]["color"]["only_rigs"]

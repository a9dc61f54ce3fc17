"""Run directories that earlier versions wrote still open, export and resume. See stored_runs/README.md."""

import shutil
import tarfile
from dataclasses import asdict
from itertools import product
from pathlib import Path

import pytest
import torch
from command_line import list_checkpoint_steps, read_json, read_log_values, run_cli
from fourdgs.tasks.runner.schema import apply_defaults

from fourdgs.formats.checkpoint import read_checkpoint
from fourdgs.formats.source import load_scene
from fourdgs.training.module import GaussianLightningModule
from fourdgs.training.restore import create_component
from fourdgs.training.stored_defaults import add_implicit_values, get_resolved_model

PSNR_TOLERANCE = 0.1  # dB; rasterizers and the training recipe may differ slightly between versions
STORED_RUNS = [*product(["format1", "format2", "format3"], ["linear", "tracks", "auto"]), ("format4", "tracks")]
pytestmark = pytest.mark.parametrize(("version", "model"), STORED_RUNS)


@pytest.fixture(scope="module")
def extracted_runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored_runs")
    for path in Path(__file__).parent.glob("stored_runs/*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def runs(extracted_runs, version, model, tmp_path):
    """The directories of one run by state: interrupted at step 25, and finished at step 40."""
    names = {state: f"{version}_{model}_{state}" for state in ("interrupted", "finished")}
    return {state: shutil.copytree(extracted_runs / name, tmp_path / name) for state, name in names.items()}


def evaluate_psnr(source, run_directory):
    """The test PSNR of `source` on the capture that `run_directory` was trained on."""
    stored_overrides = read_json(run_directory / "run.json")["overrides"]
    is_outside_run = run_directory not in source.parents
    overrides = [override for override in stored_overrides if is_outside_run and override.startswith("data")]
    output_directory = Path(f"eval_{source.name}")
    assert run_cli("eval", f"source={source}", f"output_dir={output_directory}", *overrides) == 0
    return read_json(output_directory / "test_metrics.json")["psnr"]


def test_stored_scenes_reproduce_their_psnr(runs, model):
    run = runs["finished"]
    expected = {
        run / "checkpoints/step_000040.ckpt": read_json(run / "test_metrics.json")["psnr"],
        run / "scene.4dgs": read_json(run / "scene.4dgs.json")["test"]["psnr"],
    }
    for source, psnr in expected.items():
        assert (load_scene(source).tracks is not None) == (model == "tracks")
        assert evaluate_psnr(source, run) == pytest.approx(psnr, abs=PSNR_TOLERANCE)


def test_export_preserves_the_checkpoint_psnr(runs, tmp_path):
    run = runs["interrupted"]
    assert run_cli("export", f"source={run}", "output=exported.4dgs") == 0
    expected = evaluate_psnr(run / read_json(run / "latest.json")["checkpoint"], run)
    assert evaluate_psnr(tmp_path / "exported.4dgs", run) == pytest.approx(expected, abs=PSNR_TOLERANCE)


def test_an_interrupted_run_resumes_to_the_psnr_of_the_finished_run(runs):
    run = runs["interrupted"]
    interrupted_psnr = evaluate_psnr(run / "checkpoints/step_000025.ckpt", run)
    assert run_cli("train", "resume=latest", f"output_dir={run}") == 0
    assert read_json(run / "progress.json").items() >= {"status": "finished", "step": 40}.items()
    expected = read_json(runs["finished"] / "test_metrics.json")["psnr"]
    assert interrupted_psnr < evaluate_psnr(run / "scene.4dgs", run) == pytest.approx(expected, abs=PSNR_TOLERANCE)


def test_a_finished_run_is_extended(runs):
    run = runs["finished"]
    stored_loss = read_log_values(run / "training.jsonl", "l1")[-1]
    assert run_cli("train", "resume=latest", f"output_dir={run}", "trainer.max_steps=80") == 0
    assert list_checkpoint_steps(run) == [
        40,
        80,
    ]  # keep=1, so step 40 remains only if the stored callback state was restored
    assert read_json(run / "test_metrics.json")["step"] == 80
    assert read_log_values(run / "training.jsonl", "l1")[-1] < stored_loss


def test_load_from_checkpoint_restores_a_stored_run(runs):
    path = runs["interrupted"] / "checkpoints/step_000025.ckpt"
    module = GaussianLightningModule.load_from_checkpoint(path)
    assert torch.allclose(module.scene().color, load_scene(path).color)
    assert module.fit.advance().step == 26


def test_implicit_values_cover_new_keys_and_changed_defaults(extracted_runs, version, model):
    """If this fails, add the value that stored runs were trained with to `stored_defaults.IMPLICIT_VALUES`."""
    run = extracted_runs / f"{version}_{model}_finished"
    checkpoint = read_checkpoint(run / "checkpoints/step_000040.ckpt")
    config = add_implicit_values(checkpoint["config"])
    for group in ("data", "optimizer", "densification", "loss", *(["model"] if model != "auto" else [])):
        assert apply_defaults(config[group], group).keys() == config[group].keys()

    # As if only the overrides had been recorded, which is the case under model=auto in formats 1 and 2.
    metadata = read_json(run / "run.json")
    keys = {override.partition("=")[0] for override in metadata["overrides"]}
    checkpoint["config"]["model"] = {key: value for key, value in config["model"].items() if f"model.{key}" in keys}
    resolved_model = create_component("model", get_resolved_model(checkpoint))
    expected = add_implicit_values(metadata["model"] | {"_target_": f"fourdgs.{metadata['model']['name']}"})
    del expected["_target_"]
    assert {"name": type(resolved_model).__name__, **asdict(resolved_model)} == expected

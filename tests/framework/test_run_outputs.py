import csv
import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import SHORT_RUN_OVERRIDES, list_checkpoint_steps, read_json, read_log_values, run_cli, write_capture
from PIL import Image

from fourdgs.formats.checkpoint import read_checkpoint
from fourdgs.formats.container import read_4dgs
from fourdgs.formats.ply import read_ply
from fourdgs.optimisation.fit import Fit


def test_a_run_writes_its_output_files(finished_run, capture_directory):
    run = read_json(finished_run / "run.json")
    assert (run["data_path"], run["steps"], run["seed"], run["model"]["name"]) == (
        str(capture_directory),
        100,
        0,
        "Linear",
    )
    assert "torch" in run["versions"]
    assert read_json(finished_run / "progress.json").items() >= {"status": "finished", "step": 100}.items()
    assert read_log_values(finished_run / "training.jsonl") == [20, 40, 60, 80, 100]
    assert read_log_values(finished_run / "validation.jsonl") == [0, 20, 40, 60, 80, 100]
    assert list_checkpoint_steps(finished_run) == [60, 80, 100]
    assert read_json(finished_run / "latest.json") == {"checkpoint": "checkpoints/step_000100.ckpt", "step": 100}
    assert (
        read_json(finished_run / "val_000100.json")["psnr"] > read_json(finished_run / "baseline_val.json")["psnr"] + 3
    )
    image_counts = {
        prefix: len(list(finished_run.glob(f"pictures/{prefix}_*.png")))
        for prefix in ("val", "test", "time", "animation")
    }
    assert image_counts == {"val": 6, "test": 3, "time": 3, "animation": 3}
    assert Image.open(finished_run / "pictures/test_test_r_1.png").getpixel((12, 12)) == (200, 40, 40)
    assert all(len(read_ply(finished_run / f"snapshot_{name}.ply")) for name in ("start", "middle", "end"))
    assert Image.open(finished_run / "orbit.gif").n_frames == 4
    assert not (finished_run / "failure.txt").exists()


def test_global_step_equals_fit_step(finished_run):
    checkpoint = read_checkpoint(finished_run / "checkpoints/step_000080.ckpt")
    assert checkpoint["global_step"] == 80
    assert checkpoint["config"]["trainer"]["max_steps"] == 100


def test_metrics_match_the_last_checkpoint_and_the_exported_file(finished_run, capture_directory, tmp_path):
    for name, source in {"checkpoint": finished_run / "checkpoints/step_000100.ckpt", "file": finished_run}.items():
        assert run_cli("eval", f"source={source}", f"data.path={capture_directory}", f"output_dir={name}") == 0
    metrics, report = read_json(finished_run / "test_metrics.json"), read_json(finished_run / "scene.4dgs.json")
    assert read_json(tmp_path / "checkpoint/test_metrics.json")["views"] == metrics["views"]
    assert read_json(tmp_path / "file/test_metrics.json")["psnr"] == report["test"]["psnr"] != metrics["psnr"]
    assert {"psnr", "ssim", "l1", "nonwhite_psnr"} <= set(metrics)


def test_eval_uses_the_scene_background(short_run_arguments, capture_directory, tmp_path):
    assert run_cli(*short_run_arguments, "data.background=[0,0,0]", "output_dir=run") == 0
    assert (
        run_cli("eval", "source=run/checkpoints/step_000020.ckpt", f"data.path={capture_directory}", "output_dir=eval")
        == 0
    )
    assert len({read_json(tmp_path / name / "test_metrics.json")["psnr"] for name in ("run", "eval")}) == 1


def test_default_directory_removed_callbacks_and_no_validation_views(tmp_path):
    capture = write_capture(tmp_path / "capture", splits=(("train", 6), ("test", 2)))
    removed = ("~callbacks.export", "callbacks.checkpoints=null", "data.validation=false")
    assert run_cli("train", f"data.path={capture}", *SHORT_RUN_OVERRIDES, *removed) == 0
    [directory] = (tmp_path / "outputs").iterdir()
    names = {path.name for path in directory.glob("[!.]*")}
    assert names == {
        "run.json",
        "views.json",
        "config.yaml",
        "train.log",
        "progress.json",
        "training.jsonl",
        "test_metrics.json",
        "pictures",
    }


def test_an_open_progress_file_does_not_stop_a_run(short_run_arguments, tmp_path, monkeypatch):
    replace = Path.replace

    def replace_as_on_windows(source, destination):
        if destination.name in ("progress.json", "latest.json") and destination.exists():
            raise PermissionError(13, "Access is denied", str(destination))
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", replace_as_on_windows)
    assert run_cli(*short_run_arguments, "output_dir=run") == 0
    assert read_json(tmp_path / "run/progress.json").items() >= {"status": "finished", "step": 20}.items()
    assert read_json(tmp_path / "run/latest.json")["step"] == 20
    assert not list(tmp_path.glob("run/.partial-*"))


def test_a_process_exits_without_leak_reports(short_run_arguments):
    script = "import sys; from fourdgs.tasks.launcher import main; sys.exit(main())"
    process = subprocess.run(
        [sys.executable, "-c", script, *short_run_arguments, "output_dir=run"], capture_output=True, text=True
    )
    assert process.returncode == 0
    assert process.stderr.splitlines()[-1].startswith("Wrote ")


def test_the_bar_shows_stage_and_eta(short_run_arguments, capsys):
    assert run_cli(*short_run_arguments) == 0
    assert re.search(r"\w+ 100%.*20/20 ETA 00:00, \d+ Gaussians, val [\d.]+ dB", capsys.readouterr().err)


def test_a_non_finite_loss_stops_and_keeps_the_last_checkpoint(short_run_arguments, tmp_path, monkeypatch, capsys):
    advance = Fit.advance

    def advance_or_diverge(fit):
        if fit.step == 10:
            raise FloatingPointError("the loss is not finite at step 10, view r_3")
        return advance(fit)

    with monkeypatch.context() as patch:
        patch.setattr(Fit, "advance", advance_or_diverge)
        assert run_cli(*short_run_arguments, "output_dir=run") == 1
    assert capsys.readouterr().err.endswith("error: the loss is not finite at step 10, view r_3\n")
    assert "step 10" in (tmp_path / "run/failure.txt").read_text()
    assert read_json(tmp_path / "run/progress.json")["status"] == "failed"
    assert list_checkpoint_steps(tmp_path / "run") == [4, 8]
    assert run_cli("train", "resume=latest", "output_dir=run") == 0
    assert not (tmp_path / "run/failure.txt").exists()


def test_the_live_viewer_updates_only_while_a_browser_is_connected(short_run_arguments, monkeypatch, caplog):
    from fourdgs.playback.viewer import Viewer

    scene_sizes = []
    monkeypatch.setattr(Viewer, "set_scene", lambda viewer, scene: scene_sizes.append(len(scene)))
    with caplog.at_level(logging.INFO):
        assert run_cli(*short_run_arguments, "+callbacks.viewer._target_=fourdgs.training.callbacks.LiveViewer") == 0
    assert re.search(r"Watch at http://(127.0.0.1|localhost)", caplog.text)
    assert not scene_sizes
    monkeypatch.setattr(Viewer, "has_clients", True)
    assert run_cli(*short_run_arguments, "+callbacks.viewer._target_=fourdgs.training.callbacks.LiveViewer") == 0
    assert scene_sizes


def test_export_formats(finished_run, tmp_path, run_expecting_error):
    source = f"source={finished_run}"
    assert run_cli("export", "-m", source, "output=out/a.4dgs", "export=fine,small", "output_dir=sweep") == 0
    fine, small = csv.DictReader((tmp_path / "sweep/sweep.csv").read_text().splitlines())
    assert float(fine["psnr"]) > float(small["psnr"]) > 30
    assert float(fine["megabytes"]) > float(small["megabytes"])
    assert read_json(tmp_path / "out/1/a.4dgs.json")["render_psnr"] == float(small["psnr"])

    assert run_cli("export", source, "output=b.4dgs", "export.start=0.25", "export.duration=3") == 0
    assert read_4dgs("b.4dgs").setting.seconds_per_unit == 4
    assert run_cli("export", source, "output=a.ply", "time=0") == 0
    assert (tmp_path / "a.ply").read_bytes() == (finished_run / "snapshot_start.ply").read_bytes()
    assert run_cli("export", source, "output=frames", "frames=3") == 0
    assert len(list(tmp_path.glob("frames/*.ply"))) == 3
    assert "exists" in run_expecting_error("export", source, "output=a.ply")
    assert "time" in run_expecting_error("export", source, "output=c.ply", "time=2")
    assert ".4dgs" in run_expecting_error("export", source, "output=c.obj")


def test_render_orbit_and_capture_cameras(finished_run, capture_directory, tmp_path, run_expecting_error):
    source = f"source={finished_run}"
    assert run_cli("render", source, "output=a.gif", "width=40", "frames=5", "orbit.pitch=10") == 0
    assert (Image.open("a.gif").size, Image.open("a.gif").n_frames) == ((40, 40), 5)
    assert run_cli("render", source, "output=frames", f"data.path={capture_directory}", "cameras=test") == 0
    assert [Image.open(path).size for path in tmp_path.glob("frames/*.png")] == [(24, 24)] * 3
    assert "train, val, test" in run_expecting_error(
        "render", source, "output=b.gif", f"data.path={capture_directory}", "cameras=cam9"
    )
    assert "orbit.pitch" in run_expecting_error("render", source, "output=b.gif", "orbit.pitch=100")


@pytest.mark.parametrize("source", ["", "checkpoints/step_000100.ckpt", "snapshot_end.ply"])
def test_inspect_a_scene(finished_run, capsys, source):
    assert run_cli("inspect", f"source={finished_run / source}") == 0
    assert "sh_degree: " in capsys.readouterr().out


@pytest.mark.parametrize("source", ["checkpoints/step_000100.ckpt", "snapshot_end.ply"])
def test_inspect_detects_a_renamed_scene_by_its_contents(finished_run, tmp_path, capsys, source):
    (tmp_path / "renamed.bin").write_bytes((finished_run / source).read_bytes())
    assert run_cli("inspect", f"source={tmp_path / 'renamed.bin'}") == 0
    assert "sh_degree: " in capsys.readouterr().out


def test_inspect_a_capture(capture_directory, tmp_path, capsys):
    assert run_cli("inspect", f"data.path={capture_directory}", "output_dir=check") == 0
    assert "layout: dnerf" in capsys.readouterr().out
    assert Image.open(tmp_path / "check/capture.png").width > 100

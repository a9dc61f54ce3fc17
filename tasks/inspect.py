"""`fourdgs inspect`."""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from fourdgs.data import DataOptions, load_capture
from fourdgs.errors import InputError
from fourdgs.files import raise_if_exists
from fourdgs.formats.container import describe
from fourdgs.formats.signatures import detect_file_kind
from fourdgs.formats.source import load_scene, resolve_source
from fourdgs.training.json_files import write_json

from .runner.job import Job, JobResult
from .runner.overrides import get_override_key
from .runner.unused_keys import reject_unused_keys


def run_task(job: Job, /, source: Path | None, output_dir: Path, data: DataOptions) -> JobResult:
    if source is not None and data.path is not None:
        raise InputError("give source or data.path, not both")
    if source is None:
        summary = _inspect_capture(data, output_dir)
    else:
        reject_unused_keys(job.overrides, {"data": "it applies to a capture, not to source"})
        summary = _inspect_scene(resolve_source(source))
        if "output_dir" in map(get_override_key, job.overrides):
            write_json(summary, output_dir / "scene.json")
    print(yaml.safe_dump(summary, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120), end="")
    return {name: value for name, value in summary.items() if isinstance(value, int | float | str)}


def _inspect_capture(data: DataOptions, output_directory: Path) -> dict[str, Any]:
    from fourdgs.data.inspection import inspect_capture

    raise_if_exists(output_directory / "capture.png")
    with closing(load_capture(data)) as capture:
        summary = inspect_capture(capture, output_directory / "capture.png")
    write_json(summary, output_directory / "capture.json")
    return summary


def _inspect_scene(path: Path) -> dict[str, Any]:
    if detect_file_kind(path) == ".4dgs file":
        return describe(path)
    scene = load_scene(path)
    counts = {"gaussians": len(scene), "sh_degree": scene.sh_degree, "tracks": len(scene.tracks or ())}
    return {"path": str(path), "bytes": path.stat().st_size, **counts, **asdict(scene.setting)}

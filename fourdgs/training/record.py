"""What a run recorded about itself, for resuming it and for evaluating its scenes. The files are untrusted."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import msgspec

from fourdgs.data import Capture, DataOptions
from fourdgs.errors import InputError
from fourdgs.files import expand_home
from fourdgs.formats.checkpoint import read_checkpoint
from fourdgs.formats.signatures import detect_file_kind
from fourdgs.formats.source import find_checkpoints
from fourdgs.training.json_files import read_json, write_json
from fourdgs.training.stored_defaults import add_implicit_values

RUN_FILE = "run.json"
VIEWS_FILE = "views.json"


@dataclass
class RunRecord:
    config: dict[str, Any]
    data_path: str | None = None
    overrides: list[str] | None = None  # None: from a checkpoint that predates this key
    config_name: str = "train"
    data: dict[str, Any] | None = None  # from `describe_data`

    def get_data_values(self) -> dict[str, Any]:
        """Return the run's `DataOptions` as keywords, with the absolute path."""
        names = {field.name for field in fields(DataOptions)}
        values = add_implicit_values(self.config.get("data") or {}) | {"path": self.data_path}
        return {name: value for name, value in values.items() if name in names}


def read_run_record(directory: Path) -> RunRecord | None:
    """Read run.json or, if it is missing or corrupt, the newest checkpoint that has a record."""
    with suppress(msgspec.ValidationError):
        return msgspec.convert(read_json(directory / RUN_FILE), RunRecord)
    for path in reversed(find_checkpoints(directory).values()):
        with suppress(InputError):
            return read_checkpoint_record(path)
    return None


def read_checkpoint_record(path: Path) -> RunRecord | None:
    """Return None for a checkpoint that `fourdgs train` did not write."""
    return get_checkpoint_record(read_checkpoint(path, mmap=True))


def get_checkpoint_record(checkpoint: dict[str, Any]) -> RunRecord | None:
    try:
        values = {field.name: checkpoint[field.name] for field in fields(RunRecord) if field.name in checkpoint}
        return msgspec.convert({"data_path": checkpoint["config"]["data"]["path"]} | values, RunRecord)
    except (KeyError, TypeError, msgspec.ValidationError):
        return None


def get_run_directory(scene_path: Path) -> Path:
    """Return the directory that holds the run's files, if a run wrote the file at `scene_path`."""
    directory = scene_path.resolve().parent
    return directory.parent if directory.name == "checkpoints" else directory


def find_scene_record(scene_path: Path) -> RunRecord | None:
    """Return the record of the run that wrote a checkpoint, or of the run directory that holds a scene file."""
    directory = get_run_directory(scene_path)
    if detect_file_kind(scene_path) != "checkpoint":
        return read_run_record(directory)
    record, directory_record = read_checkpoint_record(scene_path), read_run_record(directory)
    # run.json has the absolute data path also for old checkpoints, and the current one if the capture has moved.
    if record and directory_record:
        data_values = (item.get_data_values() | {"path": None} for item in (record, directory_record))
        if len({json.dumps(values, sort_keys=True) for values in data_values}) == 1:
            record.data_path = directory_record.data_path
    return record


def describe_data(capture: Capture, options: DataOptions) -> dict[str, Any]:
    """Return what identifies the data of a run or a score: its location, options and content."""
    path = options.path and str(expand_home(options.path).absolute())
    return {
        **asdict(options),
        "path": path,
        "layout": capture.layout,
        "fingerprint": capture.fingerprint,
        "content_digest": capture.content_digest,
    }


def write_view_digests(capture: Capture, directory: Path) -> None:
    splits = {"train": capture.train, "val": capture.val, "test": capture.test}
    digests = {split: {view.name: capture.view_digests[view.name] for view in views} for split, views in splits.items()}
    write_json(digests, directory / VIEWS_FILE)


def read_training_digests(directory: Path) -> dict[str, str]:
    """Return the hashes of the run's training views by name; empty if the run has no such record."""
    digests = read_json(directory / VIEWS_FILE).get("train")
    return digests if isinstance(digests, dict) else {}

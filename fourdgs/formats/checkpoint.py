"""Checkpoints: zip archives of tensors and primitives, written atomically and verified before loading."""

import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from fourdgs.errors import InputError
from fourdgs.files import write_atomically
from fourdgs.formats.migrations import MIGRATIONS
from fourdgs.formats.signatures import detect_file_kind

FORMAT_VERSION = 4
VERSION_KEY = "format_version"


def write_checkpoint(contents: dict[str, Any], path: Path | str) -> None:
    """Write `contents` to `path`, with an fsync before the atomic rename. `contents["scene"]` is `Scene.state()`."""
    path = Path(path)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        try:
            torch.save({**contents, VERSION_KEY: FORMAT_VERSION}, file)
        except RuntimeError as error:  # torch masks a write error with the error from closing the archive
            if isinstance(error.__context__, OSError | KeyboardInterrupt):
                raise error.__context__ from None
            raise
        file.flush()
        os.fsync(file.fileno())
    if os.name == "posix":
        directory_fd = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory_fd)
        finally:
            os.close(directory_fd)


def read_checkpoint(path: Path | str, *, mmap: bool = False) -> dict[str, Any]:
    """Load a checkpoint on the CPU and migrate it to `FORMAT_VERSION`. Never executes code from the file.

    With `mmap`, tensors are memory-mapped and load on first access; the file must not change while they are in use.
    """
    path = Path(path)
    if (kind := detect_file_kind(path)) != "checkpoint":
        description = f"a {kind}, which contains no training state" if kind else "corrupt or not a checkpoint"
        raise InputError(f"{path} is {description}; pass a .ckpt file from a run's checkpoints directory")
    try:
        _verify_archive(path)
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        raise InputError(f"checkpoint {path} contains objects other than tensors and primitives") from error
    except Exception as error:  # zipfile and torch raise many unrelated exception types on corrupt input
        raise InputError(f"checkpoint {path} is corrupt or incomplete ({error}); use an older checkpoint") from error
    version = contents.pop(VERSION_KEY, None) if isinstance(contents, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} is not a fourdgs checkpoint: {VERSION_KEY} is missing or not an integer")
    if not 1 <= version <= FORMAT_VERSION:
        raise InputError(
            f"checkpoint {path} has {VERSION_KEY}={version}, but this fourdgs supports 1 to {FORMAT_VERSION}; "
            "open it with the newer fourdgs that wrote it"
        )
    for source_version in range(version, FORMAT_VERSION):
        MIGRATIONS[source_version](contents)
    return contents


def _verify_archive(path: Path) -> None:
    """torch.load ignores CRCs, and leaves a tensor uninitialized if its zip entry is marked as a directory."""
    directory_attribute = 0x10
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if entry.compress_type != zipfile.ZIP_STORED or entry.external_attr & directory_attribute:
                raise zipfile.BadZipFile(f"{entry.filename} is compressed or marked as a directory")
        if corrupt_entry := archive.testzip():
            raise zipfile.BadZipFile(f"CRC mismatch in {corrupt_entry}")

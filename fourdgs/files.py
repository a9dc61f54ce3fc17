"""Atomic, durable file output that never overwrites by accident."""

import atexit
import functools
import logging
import os
import re
import shutil
import socket
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock

from fourdgs.errors import InputError

log = logging.getLogger(__name__)

MAX_NAME_BYTES = 255  # on ext4, APFS and NTFS
# `.partial-HOST-ID.suffix`. Earlier releases wrote no host and no lock file.
TEMPORARY_NAME = re.compile(r"(?P<stem>\.partial-(?:(?P<host>[0-9a-f]{8})-)?[0-9a-f]{8})(?:\.[^.]*)?")
LOCK_SUFFIX = ".lock"
# Locks on a network file system may be local to a host, so another host's files must also be this old.
ABANDONED_AGE_SECONDS = 86400


def get_cache_directory() -> Path:
    """Where demos, solved poses, decoded frames and kernels go. A temporary directory replaces a read-only home."""
    explicit_directory = os.environ.get("FOURDGS_CACHE")
    directory = Path(explicit_directory or platformdirs.user_cache_dir("fourdgs"))
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if explicit_directory:
            raise InputError(
                f"cannot create the cache directory {directory}; set FOURDGS_CACHE to another: {error}"
            ) from error
    return directory if explicit_directory or os.access(directory, os.W_OK) else _create_temporary_cache()


@functools.cache
def _create_temporary_cache() -> Path:
    """Private to this process, because cached kernels are code and the temporary directory is shared."""
    directory = Path(tempfile.mkdtemp(prefix="fourdgs-"))
    atexit.register(_remove_path, directory)
    log.warning("The user's cache directory is read-only; set FOURDGS_CACHE to keep compiled kernels between commands")
    return directory


def expand_home(path: Path | str) -> Path:
    """Expand a leading `~` or `~user`, unless `path` exists as written or there is no such user."""
    return Path(path if os.path.lexists(path) else os.path.expanduser(path))


def raise_if_exists(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} already exists; choose another name or remove it")


def raise_if_name_too_long(path: Path) -> None:
    if (byte_count := len(os.fsencode(path.name))) > MAX_NAME_BYTES:
        raise InputError(f"cannot write {path}: its name has {byte_count} bytes, and the limit is {MAX_NAME_BYTES}")


@contextmanager
def write_atomically(path: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, for a file or a directory of files.

    If the block succeeds, the contents are flushed to disk and renamed to `path`.
    """
    raise_if_name_too_long(path)
    if not replace:
        raise_if_exists(path)
    with _reserve_temporary_path(path) as temporary_path:
        yield temporary_path
        for child in temporary_path.iterdir() if temporary_path.is_dir() else ():
            _flush_to_disk(child)
        _flush_to_disk(temporary_path)
        if not replace:
            raise_if_exists(path)
        temporary_path.replace(path)
        _flush_to_disk(path.parent)


@contextmanager
def replace_files(directory: Path) -> Iterator[Path]:
    """Yield an empty directory for `write_atomically`. On success, its files replace those in `directory`."""
    with _reserve_temporary_path(directory / "files") as temporary_directory:
        temporary_directory.mkdir()
        yield temporary_directory
        for path in sorted(temporary_directory.iterdir()):  # a report, NAME.json, follows the file that it describes
            path.replace(directory / path.name)
        _flush_to_disk(directory)


@contextmanager
def _reserve_temporary_path(path: Path) -> Iterator[Path]:
    """Yield an unused path beside `path`. Its lock lets a later call remove it if this process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_files(path.parent)
    stem = f".partial-{_get_host_id()}-{uuid.uuid4().hex[:8]}"
    lock_path = path.with_name(stem + LOCK_SUFFIX)
    has_usable_suffix = re.fullmatch(r"\.\w{1,16}", path.suffix) and path.suffix != LOCK_SUFFIX
    temporary_path = path.with_name(stem + path.suffix if has_usable_suffix else stem)
    lock = FileLock(lock_path)
    with suppress(OSError, NotImplementedError):  # without lock support, `remove_abandoned_files` removes nothing
        lock.acquire()
    try:
        yield temporary_path
    finally:
        _remove_path(temporary_path)
        lock.release()
        _remove_path(lock_path)


def remove_abandoned_files(directory: Path) -> None:
    """Remove the temporary paths of `write_atomically` in `directory` whose process has died."""
    paths_by_writer: dict[tuple[str, str | None], list[Path]] = {}
    for path in directory.glob(".partial-*"):
        if match := TEMPORARY_NAME.fullmatch(path.name):
            paths_by_writer.setdefault((match["stem"], match["host"]), []).append(path)
    for (stem, host_id), paths in paths_by_writer.items():
        lock_path = directory / (stem + LOCK_SUFFIX)
        with suppress(OSError, NotImplementedError):  # includes filelock.Timeout: the writer is alive
            age_seconds = time.time() - max(path.lstat().st_mtime for path in paths)
            if host_id == _get_host_id() or age_seconds > ABANDONED_AGE_SECONDS:
                with FileLock(lock_path, blocking=False):
                    for path in set(paths) - {lock_path}:
                        _remove_path(path)
                _remove_path(lock_path)


def _get_host_id() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"


def _remove_path(path: Path) -> None:
    with suppress(OSError):  # cleanup must not mask the outcome of the write
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _flush_to_disk(path: Path) -> None:
    if not path.is_dir():
        # Windows can only flush a handle that has write access.
        with path.open("r+b") as file:
            os.fsync(file.fileno())
        return
    with suppress(OSError):  # Windows and some network file systems cannot flush a directory
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

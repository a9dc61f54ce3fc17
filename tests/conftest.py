import os
from pathlib import Path

import pytest

import fourdgs  # noqa: F401  # configures OpenMP before torch loads

# isort: split
import torch

from fourdgs.files import get_cache_directory


@pytest.fixture(scope="session")
def test_data():
    """The directory of public data sets that FOURDGS_TEST_DATA names; tests that need it are skipped without it."""
    directory = os.environ.get("FOURDGS_TEST_DATA")
    if not directory:
        pytest.skip("FOURDGS_TEST_DATA is not set")
    return Path(directory).resolve(strict=True)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests, and the commands that they start, out of the user's own cache, except for its GPU builds."""
    directory = tmp_path_factory.mktemp("cache")
    for name in ("cuda", "gsplat"):
        if (builds := get_cache_directory() / name).is_dir():
            (directory / name).symlink_to(builds)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOURDGS_CACHE", str(directory))
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Only tests marked `gpu` see one. The others, and the commands that they start, expect the CPU's exact results."""
    with pytest.MonkeyPatch.context() as patch:
        if torch.cuda.is_available() and not item.get_closest_marker("gpu"):
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")

"""A whole run of `model=handheld`, by phase."""

from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks import measure
from benchmarks.config import SuiteConfig
from benchmarks.report import Row, print_table
from benchmarks.scenes import TARGET_GAUSSIAN_COUNT, BenchmarkCase
from fourdgs import Camera, Capture, DataOptions, Fit, Handheld, create_renderer, evaluate, load_capture
from fourdgs.scene.timing import NEVER_FADES


def benchmark_handheld(config: SuiteConfig) -> None:
    """Time the camera refinement, the analysis, the seeding and the steps of one moving camera's clip."""
    size = config.select_by_size(toy=(48, 36, 6, 10), quick=(240, 135, 14, 300), full=(480, 270, 14, None))
    print_table("A handheld clip, in seconds", [measure.run_in_subprocess(_time_run, config.capture_path, *size)])


def _create_capture(width: int, height: int, frame_count: int) -> Capture:
    """A camera sways in front of moving spheres, in a room whose walls are static."""
    scene, renderer = BenchmarkCase("room", TARGET_GAUSSIAN_COUNT, width, height).scene(), create_renderer("cpu")
    scene.velocity[scene.position.norm(dim=1) > 2], scene.time_scale_raw[:] = 0, NEVER_FADES
    times = np.linspace(0, 1, frame_count)
    cameras = [
        Camera.looking_at((4, 0.4 * np.sin(angle), 0.15 * np.cos(angle)), (0, 0, 0), (0, 0, 1), 55, width, height)
        for angle in 2 * np.pi * times
    ]
    images = [renderer.render_bytes(replace(scene, sh_degree=0), *view) for view in zip(cameras, times, strict=True)]
    return Capture.from_images(cameras, times, images, options=DataOptions(validation=False))


def _time_run(path: Path | None, width: int, height: int, frame_count: int, step_count: int | None) -> Row:
    seconds: dict[str, float] = defaultdict(float)
    start = perf_counter()
    capture = (
        load_capture(DataOptions(str(path), validation=False)) if path else _create_capture(width, height, frame_count)
    )
    with closing(capture):
        seconds["Capture"], start = perf_counter() - start, perf_counter()
        fit = Fit(capture, step_count, model=Handheld())
        seconds["Camera refinement"] = perf_counter() - start
        seconds["Analysis"] = measure.time_call(lambda: fit.table)
        durations = np.sort([measure.time_call(fit.advance) for _ in range(fit.steps)])
        seconds["Three seeding steps"], seconds["Other steps"] = durations[-3:].sum(), durations[:-3].sum()
        psnr = evaluate(fit.scene(), capture, capture.test or capture.train, fit.renderer)["psnr"]
    return {
        "Steps": fit.steps,
        "Gaussians": fit.count,
        **seconds,
        "PSNR": psnr,
        "Peak (GB)": measure.get_peak_gigabytes(),
    }

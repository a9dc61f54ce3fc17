"""python -m benchmarks [AREA ...] [--quick]"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import captures, commands, editing, formats, framework, handheld, playback, rendering, training
from benchmarks.config import SuiteConfig
from benchmarks.report import describe_machine
from fourdgs.errors import InputError

AREAS = {
    "startup": commands.benchmark_startup,
    "compile": commands.benchmark_compilation,
    "commands": commands.benchmark_commands,
    "framework": framework.benchmark_framework,
    "layouts": captures.benchmark_layouts,
    "renderer": rendering.benchmark_renderer,
    "peak": rendering.benchmark_blend_throughput,
    "training": training.benchmark_training,
    "threads": training.benchmark_threads,
    "lanes": training.benchmark_lanes,
    "handheld": handheld.benchmark_handheld,
    "files": formats.benchmark_files,
    "editing": editing.benchmark_editing,
    "sdk": formats.benchmark_sdk,
    "playback": playback.benchmark_playback,
    "browser": playback.benchmark_browser,
    "large-capture": captures.benchmark_large_capture,
}
OPT_IN_AREAS = {"large-capture"}
FULL_ONLY_AREAS = {"compile", "framework", "lanes", "sdk", "browser"}  # slow or meaningless with small inputs


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Time and memory on the CPU, as Markdown tables.",
        epilog="\n".join(["areas:", *(f"  {name:15}{benchmark.__doc__}" for name, benchmark in AREAS.items())]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("areas", nargs="*", metavar="AREA", help=f"by default, all but {', '.join(OPT_IN_AREAS)}")
    parser.add_argument("--quick", action="store_true", help="small inputs, and by default only the fast areas")
    parser.add_argument("--scene", type=Path, help="your own .4dgs file, checkpoint or run directory")
    parser.add_argument("--capture", type=Path, help="your own capture")
    parser.add_argument("--train", nargs="+", default=[], metavar="KEY=VALUE", help="overrides of `fourdgs train`")
    options = parser.parse_args(arguments)
    if unknown_areas := [name for name in options.areas if name not in AREAS]:
        parser.error(f"unknown area {unknown_areas[0]!r}; choose from {', '.join(AREAS)}")
    if missing_paths := [path for path in (options.scene, options.capture) if path and not path.exists()]:
        parser.error(f"{missing_paths[0]} does not exist")
    excluded_areas = OPT_IN_AREAS | FULL_ONLY_AREAS if options.quick else OPT_IN_AREAS
    area_names = dict.fromkeys(options.areas or [name for name in AREAS if name not in excluded_areas])

    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that every subprocess selects the CPU renderer
    print(describe_machine(), flush=True)
    with tempfile.TemporaryDirectory() as temp_directory:
        user_inputs = options.scene, options.capture, tuple(options.train)
        config = SuiteConfig("quick" if options.quick else "full", Path(temp_directory), *user_inputs)
        try:
            for name in area_names:
                AREAS[name](config)
        except (InputError, ChildProcessError) as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

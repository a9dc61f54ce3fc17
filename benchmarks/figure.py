"""python -m benchmarks.figure OUTPUT_DIRECTORY [--width 800] [--frames 100]

Ray traces a hard capture for one moving camera, in the D-NeRF layout: a dark, finely textured figure whose thin limbs
cross each other.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from fourdgs.data.demo.footage import create_monocular_footage
from fourdgs.data.demo.tracer import SPHERE, SceneObject, World
from fourdgs.data.demo.writers import write_dnerf

HIP = np.array([0, 0, -0.15])
# For each limb: its joint on the trunk, the length of its two bones, their radius, and its phase.
LIMBS = (
    ((0.2, 0, 0.55), 0.38, 0.04, 0.0),
    ((-0.2, 0, 0.55), 0.38, 0.04, 0.6),
    ((0.1, 0, 0.0), 0.45, 0.055, 3.1),
    ((-0.1, 0, 0.0), 0.45, 0.055, 3.9),
)

Placement = tuple[np.ndarray, tuple[float, float, float], np.ndarray]


def compute_cloth_color(seed: int, points: np.ndarray) -> np.ndarray:
    rng = np.random.default_rng(seed)
    pattern = np.sin(points @ rng.normal(0, 12, (3, 8)) + rng.uniform(0, 7, 8)).sum(-1, keepdims=True)
    return 0.06 + rng.uniform(0.1, 0.5, 3) * (0.5 + 0.5 * np.tanh(2 * pattern - 2))


def get_trunk_rotation(time: float) -> Rotation:
    return Rotation.from_rotvec((0.25 * np.sin(5 * time), 0, 1.2 * time))


def place_trunk_part(height: float, half_size: tuple[float, float, float], time: float) -> Placement:
    rotation = get_trunk_rotation(time)
    return HIP + rotation.apply((0, 0, height)), half_size, rotation.as_rotvec()


def place_bone(limb_index: int, bone_index: int, time: float) -> Placement:
    joint, length, radius, phase = LIMBS[limb_index]
    side, swing, amplitude = np.sign(joint[0]), np.sin(7 * time + phase), 1.0 if limb_index < 2 else 0.45
    trunk = get_trunk_rotation(time)
    upper = trunk * Rotation.from_euler("yx", (-side * amplitude * (0.3 + swing), amplitude * 0.7 + 0.3 * side))
    rotations = upper, upper * Rotation.from_rotvec((amplitude * (0.6 + 0.5 * np.cos(7 * time + phase)), 0, 0))
    start = HIP + trunk.apply(joint) + bone_index * upper.apply((0, 0, -length))
    rotation = rotations[bone_index]
    return start + rotation.apply((0, 0, -length / 2)), (radius, radius, 0.6 * length), rotation.as_rotvec()


def create_figure() -> World:
    trajectories = [
        partial(place_trunk_part, 0.3, (0.2, 0.13, 0.4)),
        partial(place_trunk_part, 0.8, (0.11, 0.12, 0.14)),
        *(partial(place_bone, limb_index, bone_index) for limb_index in range(len(LIMBS)) for bone_index in (0, 1)),
    ]
    textures = (partial(compute_cloth_color, seed) for seed in range(len(trajectories)))
    return World(tuple(map(partial(SceneObject, SPHERE), textures, trajectories)), texels=128)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--width", type=int, default=800)
    parser.add_argument("--frames", type=int, default=100)
    options = parser.parse_args()
    if options.output_directory.exists():
        parser.error("OUTPUT_DIRECTORY must be new")
    footage = create_monocular_footage(options.width, options.frames)
    write_dnerf(replace(footage, world=create_figure()), options.output_directory)


if __name__ == "__main__":
    main()

import math
import resource
from fractions import Fraction

import numpy as np
import pytest
import torch
from format_scenes import assert_snapshots_close, create_random_scene, replace_file
from plyfile import PlyData

from fourdgs.errors import InputError
from fourdgs.formats.checkpoint import read_checkpoint, write_checkpoint
from fourdgs.formats.container import read_4dgs, write_4dgs
from fourdgs.formats.ply import read_ply, write_ply, write_ply_sequence
from fourdgs.formats.source import load_scene, resolve_source

MINIMAL_PLY_PROPERTIES = {"x": 1, "y": 2, "z": 3, "opacity": 0, "rot_0": 1, "rot_1": 0, "rot_2": 0, "rot_3": 0}
MINIMAL_PLY_PROPERTIES |= {f"{name}_{axis}": value for name, value in (("f_dc", 0), ("scale", -2)) for axis in range(3)}


def write_ascii_ply(path, values, newline="\n"):
    header = ["ply", "format ascii 1.0", "element vertex 1", *(f"property double {name}" for name in values)]
    path.write_text("\n".join([*header, "end_header", " ".join(map(str, values.values())), ""]), newline=newline)
    return path


def test_version_1_checkpoint_loads(tmp_path):
    """The contents are literal, so that they stay in the version 1 format when `Scene.state` changes."""
    row = torch.zeros(1, 64)
    row[0, :16] = torch.tensor([1, 2, 3, 1, 0, 0, 0, -1, -2, -3, 0, 0.5, 0, 0, 2, math.log(2)])
    row[0, [16, 32, 48, 33]] = torch.tensor([0.25, 0.5, 0.75, 0.125])
    setting = {"start": 1.0, "end": 5.0, "seconds_per_unit": 0.5, "cutoff": 0.01, "origin": (10.0, 0.0, 0.0)}
    setting |= {"up": (0.0, 1.0, 0.0), "background": (0.0, 0.0, 0.0), "linear_color": False, "view_arc": 30.0}
    setting["viewpoint"] = (0.0, 0.0, 4.0), (0.0, 0.0, 0.0), 40.0
    tracks = {
        "offsets": torch.tensor([0, 2]),
        "times": torch.tensor([1, 5]).double(),
        "wxyz": torch.tensor([[0, 0, 0, 1]] * 2).double(),  # 180 degrees about z
        "translations": torch.tensor([[0, 0, 0], [0, 0, 4]]).double(),
        "stepped": torch.tensor([False]),
    }
    state = {"rows": row, "sh_degree": 1, "setting": setting, "window": None, "cluster": torch.tensor([1])}
    torch.save({"format_version": 1, "scene": state | {"tracks": tracks}}, tmp_path / "a.ckpt")

    scene = load_scene(tmp_path / "a.ckpt")
    (tmp_path / "a.ckpt").write_bytes(bytes((tmp_path / "a.ckpt").stat().st_size))  # the scene must not alias the file
    assert {name: getattr(scene.setting, name) for name in setting} == setting
    snapshot = scene.at_time(4.0)
    assert snapshot.position[0].tolist() == pytest.approx([-2, -2, 6])
    assert snapshot.opacity.item() == pytest.approx(0.5 * math.exp(-0.5))
    assert (snapshot.log_scale.tolist(), snapshot.color.tolist()) == ([[-1, -2, -3]], [[0.25, 0.5, 0.75]])
    assert snapshot.sh.tolist() == [[[0, 0, 0], [0.125, 0, 0], [0, 0, 0]]]


@pytest.mark.parametrize("file_size_limit", [100, 20_000, 400_500])
def test_write_checkpoint_never_overwrites_and_cleans_up_after_write_error(tmp_path, file_size_limit):
    write_checkpoint({"step": 1}, tmp_path / "a.ckpt")
    with pytest.raises(InputError, match="already exists"):
        write_checkpoint({"step": 2}, tmp_path / "a.ckpt")

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="File too large"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, limits[1]))
            write_checkpoint({"values": torch.zeros(100_000)}, tmp_path / "b.ckpt")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in tmp_path.iterdir()] == ["a.ckpt"]
    assert read_checkpoint(tmp_path / "a.ckpt") == {"step": 1}


def test_corrupt_checkpoint_is_rejected_or_loads_unchanged(tmp_path):
    path, values = tmp_path / "a.ckpt", torch.arange(50.0)
    write_checkpoint({"values": values, "step": 7}, path)
    data, rejected_count = path.read_bytes(), 0
    flipped = [
        data[:offset] + bytes([data[offset] ^ 1 << (offset + offset // 8) % 8]) + data[offset + 1 :]
        for offset in range(len(data))
    ]
    for corrupted in flipped + [data[:size] for size in range(0, len(data), 50)]:
        replace_file(path, corrupted)
        try:
            contents = read_checkpoint(path)
        except InputError:
            rejected_count += 1
            continue
        assert torch.equal(contents["values"], values) and contents["step"] == 7
    assert rejected_count > 500


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"format_version": 5}, "format_version=5.*newer"),
        ({"weights": 1}, "not a fourdgs checkpoint"),
        ({"format_version": 1, "object": Fraction(1, 2)}, "objects other than tensors and primitives"),
    ],
)
def test_unsupported_torch_files_are_rejected(tmp_path, contents, message):
    torch.save(contents, tmp_path / "a.ckpt")
    with pytest.raises(InputError, match=message):
        read_checkpoint(tmp_path / "a.ckpt")


def test_wrong_file_kind_is_reported(tmp_path):
    write_4dgs(create_random_scene(), tmp_path / "a")
    with pytest.raises(InputError, match=r"is a \.4dgs file.*pass a \.ckpt"):
        read_checkpoint(tmp_path / "a")
    for read in read_checkpoint, read_4dgs:
        with pytest.raises(InputError, match="is a PLY file"):
            read(write_ascii_ply(tmp_path / "b", MINIMAL_PLY_PROPERTIES))
        with pytest.raises(InputError, match="No such file"):
            read(tmp_path / "absent")


def test_run_directory_resolves_to_scene_file_or_latest_checkpoint(tmp_path):
    with pytest.raises(InputError, match="not a run directory"):
        resolve_source(tmp_path)
    scene = create_random_scene(tracks=2)
    for step in 999_999, 1_000_000:
        write_checkpoint({"scene": scene.state()}, tmp_path / "checkpoints" / f"step_{step:06d}.ckpt")
    assert resolve_source(tmp_path).name == "step_1000000.ckpt"
    assert torch.equal(load_scene(tmp_path).at_time(0.3).position, scene.at_time(0.3).position)
    write_4dgs(scene, tmp_path / "scene.4dgs")
    assert resolve_source(tmp_path).name == "scene.4dgs"
    assert_snapshots_close(scene.at_time(0.3), load_scene(tmp_path).at_time(0.3))
    with pytest.raises(InputError, match=r"not a \.4dgs file, a checkpoint or a PLY"):
        load_scene(tmp_path / "scene.4dgs.json")


def test_ply_has_the_3dgs_layout_padded_to_degree_3(tmp_path):
    snapshot = create_random_scene(origin=(1.0, 0.0, 0.0)).at_time(0.5)
    write_ply(snapshot, tmp_path / "a.ply")
    vertex = PlyData.read(tmp_path / "a.ply")["vertex"].data
    assert vertex.itemsize == 62 * 4
    assert np.allclose(vertex["x"], snapshot.position[:, 0].numpy() + 1)
    assert np.allclose(0.5 + 0.28209479 * vertex["f_dc_2"], snapshot.color[:, 2].numpy(), atol=1e-6)
    assert np.allclose(1 / (1 + np.exp(-vertex["opacity"])), snapshot.opacity.numpy(), atol=1e-6)
    assert np.array_equal(vertex["f_rest_16"], snapshot.sh[:, 1, 1].numpy())
    assert not vertex["f_rest_3"].any()


@pytest.mark.parametrize("origin", [(0.0, 0.0, 0.0), (1e6, 0.0, -3e6)])
def test_ply_round_trip_preserves_precision(tmp_path, origin):
    snapshot = create_random_scene(degree=3, tracks=2, origin=origin).at_time(0.5)
    write_ply(snapshot, tmp_path / "a.ply")
    assert torch.equal(read_ply(tmp_path / "a.ply").sh, snapshot.sh)
    assert_snapshots_close(snapshot, load_scene(tmp_path / "a.ply").at_time(0.0), tolerance=1e-5)


def test_ply_sequence_spans_clip_and_omits_invisible_gaussians(tmp_path):
    scene = create_random_scene(start=2.0, end=4.0, cutoff=1e-6)
    paths = write_ply_sequence(scene, tmp_path, 3)
    assert [path.name for path in paths] == ["frame_00000.ply", "frame_00001.ply", "frame_00002.ply"]
    for path, time in zip(paths, (2.0, 3.0, 4.0), strict=True):
        assert_snapshots_close(scene.at_time(time), read_ply(path))
        assert read_ply(path).opacity.min() > 0.0039
    paths[0].unlink()
    with pytest.raises(InputError, match="already exists"):
        write_ply_sequence(scene, tmp_path, 3)
    assert not paths[0].exists()


def test_empty_and_ascii_ply_files_load(tmp_path):
    write_ply(create_random_scene(0).at_time(0), tmp_path / "empty.ply")
    assert len(read_ply(tmp_path / "empty.ply")) == 0
    snapshot = read_ply(write_ascii_ply(tmp_path / "a.ply", MINIMAL_PLY_PROPERTIES | {"opacity": "inf"}, "\r\n"))
    assert (snapshot.position.tolist(), snapshot.opacity.tolist()) == ([[1, 2, 3]], [1])
    assert (snapshot.color.tolist(), snapshot.sh.shape) == ([[0.5] * 3], (1, 3, 0))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"x": 0, "y": 0, "z": 0}, "point cloud, with no scale_0"),
        (MINIMAL_PLY_PROPERTIES | {"y": "nan"}, "each of its 1 vertices has a non-finite value"),
        (MINIMAL_PLY_PROPERTIES | {"f_rest_0": 0}, "1 f_rest properties"),
        (MINIMAL_PLY_PROPERTIES | {"z": ""}, "requires 14 columns but 13 were found"),
    ],
)
def test_invalid_ply_files_are_rejected_with_cause(tmp_path, values, message):
    with pytest.raises(InputError, match=message):
        read_ply(write_ascii_ply(tmp_path / "a.ply", values))


@pytest.mark.parametrize(
    ("report", "expected_name"), [('{"step": 10}', "step_20.ckpt"), ('{"step": 20}', "scene.4dgs"), ("{", "scene.4dgs")]
)
def test_run_directory_resolves_to_a_checkpoint_that_is_newer_than_its_export(tmp_path, report, expected_name):
    (tmp_path / "checkpoints").mkdir()
    for name in "scene.4dgs", "scene.4dgs.json", "checkpoints/step_20.ckpt":
        (tmp_path / name).write_text(report)
    assert resolve_source(tmp_path).name == expected_name

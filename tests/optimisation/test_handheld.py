"""The model for real footage from one moving camera, on a textured wall behind a moving square."""

import io
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from fourdgs import Camera, Capture, DataOptions, Fit, Handheld, InputError, evaluate
from fourdgs.data.calibration.reconstruction import Cameras, Tracks, triangulate_tracks
from fourdgs.data.calibration.refinement import refine_cameras
from fourdgs.optimisation.handheld.flow import get_pixel_centers, sample_image
from fourdgs.optimisation.handheld.morphology import fill_from_neighbors
from fourdgs.optimisation.handheld.segmentation import compute_minimum_cut
from fourdgs.optimisation.models import get_default_model
from fourdgs.scene.timing import NEVER_FADES
from fourdgs.training.held_out import classify_views

WALL_DEPTH, SQUARE_DEPTH = 6.0, 4.0
STEPS, MODEL = 100, Handheld(max_gaussians=6000)
TEXTURES = [
    cv2.resize(np.random.default_rng(0).uniform(*limits, (40, 40, 3)), (200, 200)).astype(np.uint8)
    for limits in ((0, (120, 255, 255)), ((200, 0, 0), (255, 150, 100)))
]


def create_camera(x, yaw=0.0):
    return Camera.looking_at((x, 0, 0), (x + yaw, 0, 1), (0, -1, 0), 40, 96, 72)


def render_view(camera, time):
    """Return the image and its depth map. The square rises, across the epipolar lines."""
    centers = get_pixel_centers(camera.height, camera.width)
    rays = camera.unproject(centers.reshape(-1, 2), np.ones(centers.size // 2)) - camera.position
    rays = rays.reshape(camera.height, camera.width, 3)
    wall, square = (camera.position[:2] + rays[..., :2] * z / rays[..., 2:] for z in (WALL_DEPTH, SQUARE_DEPTH))
    square[..., 1] += 1.0 * (time - 0.5)
    is_square = np.abs(square).max(2) < 0.5
    layers = [sample_image(TEXTURES[i], (100 + 20 * xy).astype(np.float32)) for i, xy in enumerate((wall, square))]
    return np.where(is_square[..., None], layers[1], layers[0]), np.where(is_square, SQUARE_DEPTH, WALL_DEPTH) / rays[
        ..., 2
    ]


def create_capture(cameras, has_depth=False, speed=1.0):
    times = np.linspace(0, 1, len(cameras))
    images, depths = zip(*map(render_view, cameras, speed * times), strict=True)
    return Capture.from_images(
        cameras, times, images, depths=depths if has_depth else None, options=DataOptions(validation=False)
    )


def train_until(fit, step):
    while fit.step < step:
        fit.advance()
    return fit


def get_dynamic_depths(scene):
    return scene.position[scene.time_scale_raw[:, 0] < NEVER_FADES, 2] + scene.setting.origin[2]


CAMERAS = [create_camera(x) for x in 0.9 * np.sin(np.linspace(0, 2 * np.pi, 16))]


@pytest.fixture(scope="module")
def capture():
    return create_capture(CAMERAS)


@pytest.fixture(scope="module")
def trained_and_state(capture):
    """The state is of the static stage, after its masks were refined."""
    fit, buffer = train_until(Fit(capture, STEPS, model=MODEL), 20), io.BytesIO()
    torch.save(fit.state_dict(), buffer)
    return train_until(fit, STEPS), buffer.getvalue()


@pytest.fixture(scope="module")
def trained(trained_and_state):
    return trained_and_state[0]


def test_moving_content_gets_its_depth_and_velocity(trained):
    scene = trained.scene(quick=True)
    is_static = scene.time_scale_raw[:, 0] >= NEVER_FADES
    assert get_dynamic_depths(scene).median() == pytest.approx(SQUARE_DEPTH, rel=0.08)
    assert scene.velocity[~is_static].median(0).values.tolist() == pytest.approx([0, -1.0, 0], abs=0.3)
    assert not scene.velocity[is_static].any()
    assert scene.position[is_static, 2].median() + scene.setting.origin[2] == pytest.approx(WALL_DEPTH, rel=0.05)


def test_new_viewpoint_beats_the_frame_of_that_time(trained):
    view, camera = trained.capture.train[3], create_camera(-0.2)
    expected = render_view(camera, view.time)[0].astype(float)
    actual = trained.renderer.render_bytes(trained.scene(quick=True), camera, view.time)
    assert np.abs(actual - expected).mean() < 0.4 * np.abs(trained.capture.frame(view).rgba[..., :3] - expected).mean()


def test_resuming_in_the_static_stage_is_exact(capture, trained_and_state):
    (trained, state), resumed = trained_and_state, Fit(capture, STEPS, model=MODEL)
    resumed.load_state_dict(torch.load(io.BytesIO(state)))
    assert torch.equal(train_until(resumed, STEPS).table.rows, trained.table.rows)


def test_subject_is_present_before_the_first_training_frame(trained):
    scene = trained.scene(quick=True)
    is_dynamic = scene.time_scale_raw[:, 0] < NEVER_FADES
    assert trained.capture.train[0].time > 0
    assert (scene.time_center / scene.time_scale)[is_dynamic].abs().min() < 0.6  # in deviations from time 0


def test_first_frame_keeps_its_pose_and_exposure(trained):
    assert not trained.components.compute_correction(0).any()
    assert trained.components.compute_correction(1).any()


def test_depth_maps_place_moving_content_without_parallax():
    capture = create_capture([create_camera(0, yaw) for yaw in np.linspace(-0.1, 0.1, 9)], has_depth=True)
    scene = train_until(Fit(capture, 40, model=MODEL), 40).scene(quick=True)
    assert get_dynamic_depths(scene).median() == pytest.approx(SQUARE_DEPTH, rel=0.03)


@pytest.mark.parametrize("speed", [0.0, 1.0])
def test_pan_is_reproduced_with_or_without_motion(speed):
    capture = create_capture([create_camera(0, yaw) for yaw in np.linspace(-0.1, 0.1, 9)], speed=speed)
    fit = train_until(Fit(capture, 60, model=MODEL), 60)
    assert evaluate(fit.scene(quick=True), capture, capture.train, fit.renderer)["psnr"] > 22


def test_auto_selects_it_for_continuous_opaque_footage(capture):
    assert get_default_model(capture) == Handheld()
    assert not isinstance(get_default_model(replace(capture, distance=capture.distance / 10)), Handheld)
    long_capture = replace(capture, train=sorted(3 * capture.train, key=lambda view: view.time))
    assert not isinstance(get_default_model(long_capture), Handheld)
    assert get_default_model(replace(long_capture, has_parallax=False)) == Handheld()


def test_rig_is_refused(capture):
    with pytest.raises(InputError, match="one camera"):
        Fit(replace(capture, is_rig=True), model=MODEL)


def test_filling_keeps_known_pixels_and_stays_within_their_range():
    values, is_known = np.random.default_rng(0).uniform(1, 2, (33, 47)), np.zeros((33, 47), bool)
    is_known[:9, :5] = True
    filled = fill_from_neighbors(values.astype(np.float32), is_known)
    assert filled[is_known] == pytest.approx(values[is_known])
    assert 1 <= filled.min() <= filled.max() <= 2


def test_minimum_cut_fills_weak_evidence_up_to_an_edge_and_drops_specks():
    image, scores = np.zeros((60, 60, 3), np.uint8), np.full((60, 60), -0.2, np.float32)
    image[20:40, 20:40], scores[22:38, 22:38], scores[28:32, 28:32], scores[5, 5] = 200, 2, -0.2, 2
    assert np.array_equal(compute_minimum_cut(image, scores, smoothness=5), image[..., 0] > 0)


def test_refinement_explains_a_focal_length_that_varies():
    given, zooms = [camera.resized(192, 144) for camera in CAMERAS[:4]], (1, 1.02, 0.98, 1.01)
    actual = [
        replace(camera, fx=zoom * camera.fx, fy=zoom * camera.fy) for camera, zoom in zip(given, zooms, strict=True)
    ]
    images = [render_view(camera, 0.5)[0] for camera in actual]
    refined = refine_cameras(given, images, WALL_DEPTH)
    assert refined[0] is given[0]
    # Zooming and stepping forward look almost alike here, so the check is that the rays of each point intersect.
    points = np.array(
        [
            (x * size, y * size, z)
            for size, z in ((1.2, WALL_DEPTH), (0.4, SQUARE_DEPTH))
            for x in (-1, 1)
            for y in (-1, 1)
        ]
    )
    pixels = np.vstack([camera.project(points)[0] for camera in actual])
    tracks = Tracks.from_observations(np.tile(np.arange(8), 4), np.repeat(np.arange(4), 8), pixels)
    before, after = (
        triangulate_tracks(Cameras.from_pinhole_cameras(cameras), tracks, np.inf, 0).compute_errors().mean()
        for cameras in (given, refined)
    )
    assert after < 0.25 * before
    assert refined[1].fx > given[0].fx > refined[2].fx
    assert refine_cameras(given, [np.zeros_like(image) for image in images], WALL_DEPTH) is None


def test_backdrop_covers_what_no_frame_saw(trained):
    camera = create_camera(0, yaw=0.35)
    alphas = [trained.renderer.render_depth(trained.scene(quick), camera, 0.5)[1].min() for quick in (True, False)]
    assert alphas[0] < 0.5 < 0.9 < alphas[1]


def test_held_out_views_are_classified(capture):
    fixed_camera_views = [replace(view, name="fixed", camera=CAMERAS[0]) for view in capture.train]
    assert classify_views(capture, capture.test) == "camera_path"
    assert classify_views(capture, fixed_camera_views) == "other_camera"
    assert classify_views(capture, capture.train) == "training"
    assert classify_views(replace(capture, is_rig=True), capture.test) == "training_cameras"

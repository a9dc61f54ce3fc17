"""End-to-end tests of the viewer in headless Chromium. Positions are measured from the canvas pixels."""

import base64
import io
import json
import shutil
import socket
import time
from contextlib import closing

import numpy as np
import pytest
from delay_proxy import DelayProxy
from fake_viewport import FakeViewport
from PIL import Image
from playback_scenes import BLUE, GREEN, RED, find_color_centroid, make_gaussians, make_rgb_scene

from fourdgs.playback.camera_path import read_camera_path
from fourdgs.playback.orbit import OrbitOptions
from fourdgs.playback.viewer import Viewer, ViewerOptions
from fourdgs.render.reference import ReferenceRenderer

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM_PATH is None, reason="chromium is not on PATH")

CHROMIUM_FLAGS = ["--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update"]
CHROMIUM_FLAGS += ["--disable-sync", "--enable-unsafe-swiftshader"]
TITLE = "<img src=x onerror=alert(1)> *café* {1+1}.4dgs"
CANVAS_SELECTOR = "canvas[data-engine]"
CANVAS_CENTER = (200, 300)
# Each displayed frame is uploaded to a texture.
COUNT_FRAMES_SCRIPT = """
window.displayedCount = 0;
const { texSubImage2D } = WebGL2RenderingContext.prototype;
WebGL2RenderingContext.prototype.texSubImage2D = function (...values) {
  displayedCount += values.at(-1) instanceof HTMLImageElement;
  return texSubImage2D.apply(this, values);
};
"""


class CountingRenderer(ReferenceRenderer):
    call_count = 0

    def render_bytes(self, *arguments):
        self.call_count += 1
        return super().render_bytes(*arguments)


class ViewerPage:
    def __init__(self, page, viewer, renderer, proxy):
        self.page, self.viewer, self.renderer, self.proxy, self.requests = page, viewer, renderer, proxy, []
        self.player, self.errors = viewer._worker.player, []
        page.set_default_timeout(60_000)
        page.context.on("request", lambda request: self.requests.append(request.url))
        page.on("websocket", lambda connection: self.requests.append(connection.url))
        page.on("pageerror", lambda error: self.errors.append(error))
        page.add_init_script(COUNT_FRAMES_SCRIPT)
        page.goto(proxy.url)
        self.wait_until(lambda image: find_color_centroid(image, GREEN) is not None)
        self.time_box, self.speed_box = (page.locator(".mantine-NumberInput-input").nth(index) for index in (1, 2))
        self.time_track, self.status = page.locator(".mantine-Slider-track").nth(1), page.locator("#viewer-status")

    def wait_for_state(self, condition):
        """Unlike `wait_until`, this does not read the canvas, which is slow."""
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "timed out after 60 s waiting for the condition"
            self.page.wait_for_timeout(30)

    def read_canvas(self):
        encoded = self.page.evaluate(f"document.querySelector('{CANVAS_SELECTOR}')?.toDataURL().split(',')[1]")
        if not encoded:
            return np.zeros((1, 1, 3))
        return np.array(Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB")).astype(int)

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition(image := self.read_canvas()):
            assert time.monotonic() < deadline, "timed out after 60 s waiting for the canvas condition"
            self.page.wait_for_timeout(50)
        return image

    def wait_until_idle(self):
        """Return the canvas image once the renderer is idle."""

        def is_idle(previous_image):
            call_count = self.renderer.call_count
            self.page.wait_for_timeout(400)
            return call_count == self.renderer.call_count and np.array_equal(previous_image, self.read_canvas())

        return self.wait_until(is_idle)

    def press_key(self, key, expected_button=None):
        self.page.keyboard.press(key)
        if expected_button:
            self.page.get_by_role("button", name=expected_button).wait_for()

    def drag_mouse(self, button, dx, dy):
        self.page.mouse.move(*CANVAS_CENTER)
        self.page.mouse.down(button=button)
        self.page.mouse.move(CANVAS_CENTER[0] + dx, CANVAS_CENTER[1] + dy, steps=2)
        self.page.mouse.up(button=button)

    def measure_offset(self, image, color):
        """Return the offset of the `color` Gaussian from `initial_image` in CSS pixels, or NaN if it is not visible."""
        centroid = find_color_centroid(image, color)
        scale = self.page.viewport_size["height"] / len(image)
        initial_centroid = (
            find_color_centroid(self.initial_image, color) * self.page.viewport_size["height"] / len(self.initial_image)
        )
        return np.full(2, np.nan) if centroid is None else centroid * scale - initial_centroid

    def is_initial_view(self, image):
        return all(np.abs(self.measure_offset(image, color)).max() < 3 for color in (RED, GREEN, BLUE))

    def select_option(self, current_label, new_label):
        self.page.locator(f"input[value='{current_label}']:visible").click()
        self.page.get_by_role("option", name=new_label, exact=True).click()


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("viewer")


@pytest.fixture(scope="module")
def shared_viewer_page(output_directory):
    orbit = OrbitOptions(yaw=-90, pitch=20, distance=5, target=(0, 0, 0))
    options, renderer = ViewerOptions(port=0, width=120, height=120, fps=30, orbit=orbit), CountingRenderer()
    with (
        Viewer(make_rgb_scene(), renderer, options, title=TITLE, output_directory=output_directory) as viewer,
        closing(DelayProxy(get_port(viewer))) as proxy,
        playwright.sync_playwright() as driver,
    ):
        viewer._worker.submit(viewer._worker.player.toggle_playing)
        browser = driver.chromium.launch(executable_path=CHROMIUM_PATH, args=CHROMIUM_FLAGS)
        # Software WebGL dominates the processor time, so the page has few pixels and no animations.
        page = browser.new_page(
            viewport={"width": 720, "height": 440}, device_scale_factor=0.5, reduced_motion="reduce"
        )
        viewer_page = ViewerPage(page, viewer, renderer, proxy)
        viewer_page.initial_image = viewer_page.wait_until_idle()
        yield viewer_page
        browser.close()


@pytest.fixture
def viewer_page(shared_viewer_page):
    state = shared_viewer_page.viewer._worker.viewports
    previous_orbits = [viewport_state.orbit for viewport_state in state.values()]
    shared_viewer_page.press_key("r")
    shared_viewer_page.wait_for_state(lambda: next(iter(state.values())).orbit not in previous_orbits)
    shared_viewer_page.wait_until(shared_viewer_page.is_initial_view)
    yield shared_viewer_page
    assert shared_viewer_page.errors == []


@pytest.fixture
def remote_page(viewer_page):
    """The page with a round trip of 100 ms."""
    viewer_page.proxy.delay_seconds = 0.05
    yield viewer_page
    viewer_page.proxy.delay_seconds = 0


@pytest.fixture
def slow_page(remote_page):
    """The remote page with a throttled CPU. Throttling busy-waits, so only tests of timing use it."""
    session = remote_page.page.context.new_cdp_session(remote_page.page)
    session.send("Emulation.setCPUThrottlingRate", {"rate": 2})
    yield remote_page
    session.send("Emulation.setCPUThrottlingRate", {"rate": 1})


def get_port(viewer):
    return int(viewer.url.rsplit(":")[-1])


def test_left_drag_orbits(viewer_page):
    viewer_page.drag_mouse("left", 110, 0)  # 90 degrees: the green Gaussian moves from the right to behind the center
    image = viewer_page.wait_until(lambda image: viewer_page.measure_offset(image, GREEN)[0] < -70)
    assert abs(viewer_page.measure_offset(image, RED)[0]) < 5


@pytest.mark.parametrize("button", ["right", "middle"])
def test_right_or_middle_drag_pans(viewer_page, button):
    viewer_page.drag_mouse(button, 40, -30)
    viewer_page.wait_until(
        lambda image: all(
            np.abs(viewer_page.measure_offset(image, color) - (40, -30)).max() < 10 for color in (RED, GREEN)
        )
    )


def test_the_wheel_zooms(viewer_page):
    viewer_page.page.mouse.move(*CANVAS_CENTER)
    viewer_page.page.mouse.wheel(0, 600)
    viewer_page.wait_until(
        lambda image: (
            viewer_page.measure_offset(image, GREEN)[0] < -8 and viewer_page.measure_offset(image, BLUE)[0] > 3
        )
    )


def test_an_arrow_key_orbits(viewer_page):
    viewer_page.page.keyboard.down("ArrowLeft")
    viewer_page.wait_until(lambda image: viewer_page.measure_offset(image, GREEN)[0] < -8)
    viewer_page.page.keyboard.up("ArrowLeft")
    viewer_page.wait_until_idle()


def test_space_plays_and_o_toggles_the_orbit(viewer_page):
    viewer_page.press_key("o", expected_button="Start orbit (O)")
    viewer_page.press_key("Space", expected_button="Pause (Space)")
    image = viewer_page.wait_until(lambda image: viewer_page.measure_offset(image, RED)[1] < -15)
    assert np.abs(viewer_page.measure_offset(image, GREEN)).max() < 3
    viewer_page.press_key("o", expected_button="Stop orbit (O)")
    viewer_page.wait_until(lambda image: viewer_page.measure_offset(image, GREEN)[0] < -15)
    viewer_page.press_key("Space", expected_button="Play (Space)")
    viewer_page.wait_until_idle()


def test_the_sliders_scrub(viewer_page):
    phase_slider, time_slider = viewer_page.page.locator(".mantine-Slider-track").all()
    time_slider.click()  # the slider's center: the clip's midpoint
    image = viewer_page.wait_until(lambda image: viewer_page.measure_offset(image, RED)[1] < -60)
    assert np.abs(viewer_page.measure_offset(image, GREEN)).max() < 3
    viewer_page.press_key("r")
    viewer_page.wait_until(viewer_page.is_initial_view)
    phase_slider.click()  # phase 0.5: the end of the clip, viewed from behind
    viewer_page.wait_until(
        lambda image: (
            viewer_page.measure_offset(image, RED)[1] < -140 and viewer_page.measure_offset(image, GREEN)[0] < -140
        )
    )


def test_a_typed_time_beyond_the_clip_is_clamped_to_its_end(viewer_page):
    viewer_page.page.locator(".mantine-NumberInput-input").nth(1).fill("7")
    viewer_page.wait_until(lambda image: viewer_page.measure_offset(image, RED)[1] < -140)


def test_shading_and_background_controls_update_the_image(viewer_page):
    viewer_page.select_option("Color", "Clusters")
    viewer_page.wait_until(lambda image: np.ptp(image, axis=2).max() < 30 and image.min() < 200)
    viewer_page.select_option("Clusters", "Color")
    color_input = viewer_page.page.locator(".mantine-ColorInput-input")
    for text, level in [("rgb(0, 0, 0)", 0), ("rgb(255, 255, 255)", 255)]:
        color_input.fill(text)
        color_input.press("Enter")
        viewer_page.wait_until(lambda image, level=level: np.abs(image[5, 5] - level).max() < 4)


def test_set_scene_updates_the_image(viewer_page):
    assert viewer_page.viewer.has_clients
    viewer_page.viewer.set_scene(make_gaussians([0, 0, 0], BLUE))
    viewer_page.wait_until(
        lambda image: find_color_centroid(image, RED) is None and find_color_centroid(image, BLUE) is not None
    )
    viewer_page.viewer.set_scene(make_rgb_scene())


def test_keys_work_after_using_an_input(remote_page):
    player, color_box = remote_page.player, remote_page.page.locator(".mantine-ColorInput-input")
    for box, key, is_done in [
        (remote_page.speed_box, "o", lambda: not player.is_orbiting),
        (color_box, "o", lambda: player.is_orbiting),
        (remote_page.time_box, "Space", lambda: player.is_playing),
        (color_box, "Space", lambda: not player.is_playing),
        (color_box, "r", lambda: player.phase == 0),
    ]:
        box.focus()
        box.press("End")
        remote_page.press_key(key)
        remote_page.wait_for_state(is_done)
    assert (color_box.input_value(), remote_page.speed_box.input_value()) == ("rgb(255, 255, 255)", "1")


def test_the_time_slider_and_the_frame_agree_after_input_during_playback(slow_page):
    player = slow_page.player
    slow_page.press_key("Space", expected_button="Pause (Space)")
    slow_page.time_track.click(force=True)
    slow_page.page.get_by_role("button", name="Play (Space)").wait_for()
    clicked_time = player.state.time
    assert clicked_time == pytest.approx(0.5, abs=0.02)
    assert float(slow_page.time_box.input_value()) == pytest.approx(clicked_time)

    (viewport,) = slow_page.viewer._worker.viewports
    camera = viewport.get_camera()
    slow_page.page.keyboard.press("ArrowLeft", delay=200)
    slow_page.wait_for_state(lambda: player.state.time == pytest.approx(clicked_time - 0.001))

    slow_page.press_key("Space", expected_button="Pause (Space)")
    assert viewport.get_camera().position == pytest.approx(camera.position, abs=1e-4)
    slow_page.time_box.select_text(force=True)
    slow_page.page.keyboard.type("0.25", delay=100)
    slow_page.wait_for_state(lambda: player.state.time == pytest.approx(0.25) and viewport.is_idle())
    slow_page.time_box.blur()
    slow_page.wait_until_idle()
    assert float(slow_page.time_box.input_value()) == 0.25 and not player.is_playing


def test_a_slow_page_displays_every_frame_and_is_sharp_when_paused(slow_page):
    page, ((viewport, _),) = slow_page.page, slow_page.viewer._worker.viewports.items()
    slow_page.wait_until_idle()
    sent_count = viewport.frame_window.sent_count
    page.evaluate("displayedCount = 0")
    slow_page.press_key("Space")
    slow_page.wait_for_state(lambda: viewport.frame_window.sent_count > sent_count + 12)
    slow_page.press_key("Space", expected_button="Play (Space)")
    slow_page.wait_until_idle()
    assert page.evaluate("displayedCount") == viewport.frame_window.sent_count - sent_count
    # viser's adaptive ratio, which takes several seconds to drop, is disabled by a fixed one.
    assert page.evaluate("__viserTestpoints.devSettings.get().fixedDpr") == 0.5
    assert page.locator(CANVAS_SELECTOR).evaluate("canvas => canvas.width === canvas.clientWidth / 2")


def test_empty_still_and_unplayable_scenes_are_described_and_have_no_time_slider(remote_page):
    page = remote_page.page
    for scene, text, slider_count in [
        (make_gaussians([0, 0, 0]), "1 Gaussian. A still scene", 1),
        (make_rgb_scene(end=1.797693e308), "times are too large to play", 1),
        (make_gaussians([]), "The scene is empty", 0),
        (make_rgb_scene(), "3 Gaussians. A clip of 1 s.", 2),
    ]:
        remote_page.viewer.set_scene(scene)
        page.get_by_text(text).first.wait_for()
        playwright.expect(page.locator(".mantine-Slider-track")).to_have_count(slider_count, timeout=60_000)


def test_the_up_axis_turns_the_scene(remote_page):
    remote_page.select_option("From the scene", "-z")  # the red Gaussian starts below the others
    remote_page.wait_until(lambda image: remote_page.measure_offset(image, RED)[1] < -120)
    remote_page.select_option("-z", "From the scene")
    remote_page.wait_until(remote_page.is_initial_view)


def test_keyframes_are_saved_as_a_path_without_overwriting(viewer_page, output_directory):
    page, existing_path = viewer_page.page, output_directory / "camera_path_001.json"
    existing_path.write_text("existing")
    viewer_page.press_key("k")
    page.get_by_text("1 keyframe, 0 s.").wait_for()
    viewer_page.time_box.fill("0.2")
    viewer_page.drag_mouse("left", 110, 0)
    viewer_page.wait_until(lambda image: viewer_page.measure_offset(image, GREEN)[0] < -70)
    displayed_image = viewer_page.wait_until_idle()
    viewer_page.press_key("k")
    page.get_by_text("2 keyframes, 2 s.").wait_for()
    viewer_page.press_key("Escape")
    page.get_by_text("The keyframes are not saved").wait_for()
    page.get_by_role("button", name="Save path").click()
    page.get_by_text("camera_path_002.json").wait_for()
    assert existing_path.read_text() == "existing" and len(list(output_directory.iterdir())) == 2
    path = read_camera_path(output_directory / "camera_path_002.json")
    assert (len(path.cameras), path.fps, path.times[0], path.times[-1]) == (61, 30, 0, pytest.approx(0.2))
    camera = path.cameras[-1].resized(*displayed_image.shape[1::-1])
    expected_pixel = camera.project(np.array([[0, 0, -0.45]]))[0][0]
    assert np.abs(find_color_centroid(displayed_image, RED) - expected_pixel).max() < 4

    output_directory.rename(output_directory.with_name("moved_viewer"))
    output_directory.write_text("")  # a file in its place makes saving fail, even for root
    with page.expect_download() as download:
        page.get_by_role("button", name="Save path").click()
    assert len(json.loads(download.value.path().read_text())["frames"]) == 61


def test_reset_in_another_tab_leaves_this_camera_alone(remote_page):
    worker, other_tab = remote_page.viewer._worker, FakeViewport()  # a second page would take as long as all the tests
    worker.submit(lambda: worker.attach(other_tab))
    worker.submit(lambda: remote_page.player.scrub_phase(remote_page.player.phase + 0.125))  # orbits by 45 degrees
    remote_page.drag_mouse("right", 0, -30)
    remote_page.wait_until(lambda image: remote_page.measure_offset(image, GREEN)[0] < -15)
    expected = find_color_centroid(remote_page.wait_until_idle(), GREEN)
    worker.submit(lambda: worker.reset_view(other_tab))
    remote_page.wait_for_state(lambda: remote_page.player.phase == 0)
    assert np.abs(find_color_centroid(remote_page.wait_until_idle(), GREEN) - expected).max() < 2
    assert worker.viewports[other_tab].start_phase == remote_page.player.orbit_phase
    worker.submit(lambda: worker.detach(other_tab))


def test_on_a_phone_the_panel_is_below_the_scene(remote_page):
    page, desktop_size = remote_page.page, remote_page.page.viewport_size
    page.set_viewport_size({"width": 360, "height": 640})
    canvas, panel = page.locator(CANVAS_SELECTOR), page.locator(".mantine-Paper-root[style*='position: fixed']")
    remote_page.wait_for_state(lambda: abs(canvas.bounding_box()["height"] - panel.bounding_box()["y"]) < 1)
    assert canvas.bounding_box()["width"] == 360 and canvas.bounding_box()["height"] > 360
    remote_page.wait_until(lambda image: all(find_color_centroid(image, color) is not None for color in (RED, GREEN)))
    page.set_viewport_size(desktop_size)


def test_the_title_is_escaped_and_all_requests_go_to_the_viewer(viewer_page):
    assert viewer_page.page.get_by_text(TITLE, exact=True).count() == 1
    assert viewer_page.page.title() == f"{TITLE} - fourdgs"
    address = viewer_page.proxy.url.removeprefix("http://")
    allowed_prefixes = (f"http://{address}", f"ws://{address}", f"blob:http://{address}", "data:")
    assert viewer_page.requests and [url for url in viewer_page.requests if not url.startswith(allowed_prefixes)] == []


def test_escape_closes_an_open_pane_first_and_then_the_viewer(remote_page):
    page, viewer = remote_page.page, remote_page.viewer
    page.locator("button:has(.tabler-icon-adjustments)").click()
    remote_page.press_key("Escape")
    page.locator("button:has(.tabler-icon-adjustments)").wait_for()
    page.locator(".mantine-ColorInput-input").click()
    remote_page.press_key("Escape")
    remote_page.press_key("o", expected_button="Start orbit (O)")  # the server has handled every earlier key
    remote_page.press_key("Escape")
    remote_page.status.get_by_text("The viewer is closed").wait_for()
    viewer.wait()
    socket.create_server(("127.0.0.1", get_port(viewer))).close()


def test_the_page_reconnects_and_keeps_the_final_status_and_scene(shared_viewer_page):
    viewer_page = shared_viewer_page
    viewer_page.viewer.close()
    with Viewer(make_rgb_scene(), ReferenceRenderer(), ViewerOptions(port=0, width=60, height=60)) as viewer:
        viewer.set_status("Step 1 of <b>9</b>")
        viewer_page.proxy.target_port, viewer_page.proxy.delay_seconds = get_port(viewer), 0.05
        viewer_page.status.get_by_text("Step 1 of <b>9</b>").wait_for()
        viewer.set_scene(make_gaussians([0, 0, 0], BLUE))
        viewer.finish("Training finished.")
    viewer_page.status.get_by_text("Training finished. The viewer is closed").wait_for()
    viewer_page.wait_until(lambda image: find_color_centroid(image, RED) is None and image.min() < 100)
    assert viewer_page.errors == []

"""The viewer's control panel, and the effect of each key and slider."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

import viser

from fourdgs.playback.loop import MAX_SPEED, MIN_SPEED
from fourdgs.playback.orbit import AXES
from fourdgs.playback.viewer.browser import BrowserViewport
from fourdgs.playback.viewer.path_controls import PathControls
from fourdgs.playback.viewer.render_worker import RenderWorker
from fourdgs.playback.viewer.widgets import Widgets, format_paragraph

TIMING_CHOICES = {"Ping-pong": "pingpong", "Real time": "realtime", "Bullet time": "bullet"}
SHADING_CHOICES = {"Color": "color", "Depth": "depth", "Motion": "motion", "Clusters": "cluster"}
UP_CHOICES = {"From the scene": None} | {axis: axis for axis in AXES}
SLIDER_STEPS = 1000
# The time slider cannot display other lengths. The loop slider scrubs any clip.
MIN_SLIDER_SECONDS, MAX_SLIDER_SECONDS = 1e-3, 1e9
LOADING_TEXT = "Preparing the first picture. On first use, the renderer has to be compiled."
HELP_TEXT = "Drag to orbit, right-drag to pan, scroll or pinch to zoom. Esc closes the viewer."


class Panel:
    def __init__(
        self,
        gui: viser.GuiApi,
        worker: RenderWorker,
        viewports: Mapping[int, BrowserViewport],
        title: str,
        output_directory: Path | None,
    ) -> None:
        self._worker = worker
        self.status = ""  # any thread may assign it
        player, widgets = worker.player, Widgets(gui, worker, viewports)
        gui.configure_theme(show_logo=False, show_share_button=False)
        gui.main_panel.dock_right()
        if title:
            gui.add_html(format_paragraph(title))
        self._summary_text = gui.add_html("")

        self._play_button = widgets.add_button("", lambda _: player.toggle_playing())
        self._orbit_button = widgets.add_button("", lambda _: player.toggle_orbit())
        widgets.add_button("Reset (R)", worker.reset_view)
        # The page's script sets these from each frame that it displays, and reports their input as events.
        self._phase_slider = gui.add_slider("Loop", 0.0, 1.0, 1 / SLIDER_STEPS, 0.0)
        self._time_slider = gui.add_slider("Time (s)", 0.0, 1.0, 1 / SLIDER_STEPS, 0.0)
        self.slider_ids = {"phase": self._phase_slider._impl.uuid, "seconds": self._time_slider._impl.uuid}
        self._speed_input = gui.add_number("Speed", float(player.speed), min=MIN_SPEED, max=MAX_SPEED, step=0.05)
        widgets.bind_input(self._speed_input, lambda value: setattr(player, "speed", value))
        self._timing_dropdown = widgets.add_dropdown("Timing", TIMING_CHOICES, player.loop.timing, player.set_timing)
        widgets.add_dropdown("View", SHADING_CHOICES, player.shading, lambda value: setattr(player, "shading", value))
        widgets.add_dropdown("Up axis", UP_CHOICES, worker.orbit_options.up, worker.set_up_axis)
        red, green, blue = (round(255 * channel) for channel in player.background or player.loop.setting.background)
        widgets.bind_input(
            gui.add_rgb("Background", (red, green, blue)),
            lambda value: setattr(player, "background", tuple(channel / 255 for channel in value)),
        )
        if worker.frusta:
            widgets.bind_input(gui.add_checkbox("Cameras", player.show_cameras), worker.set_cameras_visible)
        self._path_controls = PathControls(gui, widgets, worker, output_directory)
        gui.add_html(format_paragraph(HELP_TEXT))

        self._event_handlers: dict[str, Callable[..., None]] = {
            "toggle_playing": lambda _: player.toggle_playing(),
            "toggle_orbit": lambda _: player.toggle_orbit(),
            "reset": worker.reset_view,
            "add_keyframe": self._path_controls.add_keyframe,
            "close": self._close_viewer,
            "scrub_phase": lambda viewport, phase: self._scrub(viewport, player.scrub_phase, phase),
            "scrub_seconds": lambda viewport, seconds: self._scrub(
                viewport, player.scrub_time, seconds / (player.loop.clip_seconds or 1)
            ),
        }
        self.refresh()

    def submit_event(self, viewport: BrowserViewport, event: str, values: tuple[float, ...]) -> None:
        """Queue the effect of a key or slider event from the page of `viewport`."""
        handler = self._event_handlers[event]
        self._worker.submit_for(viewport, lambda: handler(viewport, *values))

    def refresh(self) -> None:
        """Update the controls from the worker's state. viser sends only the values that change."""
        player, summary = self._worker.player, self._worker.summary
        self._summary_text.content = format_paragraph(summary.text)
        self._play_button.label = "Pause (Space)" if player.is_playing else "Play (Space)"
        self._orbit_button.label = "Stop orbit (O)" if player.is_orbiting else "Start orbit (O)"
        for control in (self._play_button, self._orbit_button, self._phase_slider, self._speed_input):
            control.visible = not summary.is_empty
        self._timing_dropdown.visible = summary.is_animated
        self._refresh_time_slider(player.loop.clip_seconds)
        self._path_controls.refresh()
        lines = [self.status, summary.text * summary.is_empty, LOADING_TEXT * (not self._worker.has_rendered)]
        for viewport in self._worker.viewports:
            viewport.send_status("\n".join(filter(None, lines)))

    def _refresh_time_slider(self, clip_seconds: float) -> None:
        slider = self._time_slider
        slider.visible = MIN_SLIDER_SECONDS <= clip_seconds <= MAX_SLIDER_SECONDS
        if slider.visible:
            slider.precision = precision = max(0, -math.floor(math.log10(clip_seconds / SLIDER_STEPS)))
            slider.step = 10.0**-precision
            slider.max = round(clip_seconds, precision)

    def _scrub(self, viewport: BrowserViewport, seek: Callable[[float], None], fraction: float) -> None:
        seek(min(max(fraction, 0.0), 1.0))
        self._worker.viewports[viewport].scrub_count += 1

    def _close_viewer(self, viewport: BrowserViewport) -> None:
        if self._path_controls.confirm_close(viewport):
            self._worker.stop()

"""The loaded data set, which is the same type for every layout."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from torch import Tensor

from fourdgs.data.demo import DEMOS
from fourdgs.data.digests import DIGEST_LENGTH, compute_shot_digests, encode_rounded
from fourdgs.data.frames.cache import FrameCache
from fourdgs.data.options import DataOptions
from fourdgs.data.recording import PointCloud
from fourdgs.errors import InputError
from fourdgs.frame import Frame
from fourdgs.geometry.camera import Camera
from fourdgs.scene.scene import Setting


@dataclass(frozen=True, eq=False)
class View:
    name: str  # unique, and valid as part of a file name
    camera: Camera  # source coordinates, undistorted, at the training resolution
    time: float
    camera_id: str
    time_offset: float = 0.0  # the exposure is at time + time_offset; under a frame

    def __repr__(self) -> str:
        size = f"{self.camera.width}x{self.camera.height}"
        return f"View({self.name!r}, time={self.time:g}, camera_id={self.camera_id!r}, {size})"


@dataclass(frozen=True, eq=False)
class Capture:
    train: list[View]  # each split is sorted by time
    val: list[View]
    test: list[View]
    layout: str
    split_note: str
    setting: Setting
    distance: float  # median distance from the cameras to the subject
    is_rig: bool  # fixed cameras, several at each time
    points: PointCloud | None  # the point cloud supplied with the capture
    notes: list[str]  # assumptions made and data skipped while loading
    cache: FrameCache
    start_offsets: dict[str, float] = field(default_factory=dict)  # seconds by camera_id, from synchronization
    has_parallax: bool = True  # False: a pan or tripod shot, whose depth is unknown

    @staticmethod
    def from_images(
        cameras: Iterable[Camera],
        times: Iterable[float] | None,
        images: Iterable[np.ndarray | Tensor],
        *,
        masks: Iterable[np.ndarray | Tensor | None] | None = None,
        depths: Iterable[np.ndarray | Tensor | None] | None = None,
        camera_ids: Iterable[str | int] | None = None,
        options: DataOptions | None = None,
    ) -> "Capture":
        """Create a capture from arrays, which are copied. Each argument but `options` has one entry per image.

        `images` are [H, W, 3 or 4], uint8 or floats in [0, 1]. `times=None` is a static scene. `masks` [H, W] are
        False or 0 at pixels to ignore. `depths` [H, W] are along the optical axis, in the cameras' units. Both may
        have another resolution than the image. A view's name is its index, such as "0003".
        """
        # Imported here, because `loading` imports this module.
        from fourdgs.data.loading import build_capture
        from fourdgs.data.loading.arrays import create_recording

        options = DataOptions() if options is None else options
        if not isinstance(options, DataOptions):
            raise InputError(f"options must be a DataOptions, got {type(options).__name__}")
        if options.path is not None or options.layout != "auto":
            raise InputError(
                f"options.path={options.path!r} and options.layout={options.layout!r} must be left unset "
                "for images in memory"
            )
        return build_capture("memory", create_recording(cameras, times, images, masks, depths, camera_ids), options)

    def __repr__(self) -> str:
        return (
            f"Capture({self.layout!r}, train={len(self.train)}, val={len(self.val)}, test={len(self.test)}, "
            f"time={self.setting.start:g}..{self.setting.end:g}, is_rig={self.is_rig})"
        )

    @property
    def views(self) -> list[View]:
        return self.train + self.val + self.test

    def frame(self, view: View, downscale_factor: float = 1) -> Frame:
        """Return the frame at the size of `view.camera.downscale(downscale_factor)`. It is shared: do not modify it."""
        return self.cache.get(view.name, downscale_factor)

    def prefetch(self, views: Iterable[View], downscale_factor: float = 1) -> None:
        """Start decoding `views` in the background, in order, up to the cache's capacity."""
        self.cache.prefetch((view.name for view in views), downscale_factor)

    def close(self) -> None:
        """Stop prefetching and release memory and disk space. Later requests decode frames again."""
        self.cache.close()

    @property
    def wait_seconds(self) -> float:
        """Total time that calls to `frame` have blocked."""
        return self.cache.wait_seconds

    @cached_property
    def background_cache(self) -> dict[str, tuple[Camera, Frame]]:
        """By camera_id, the temporal medians that any `ChangeDetector` of this capture has computed."""
        return {}

    @cached_property
    def has_alpha(self) -> bool:
        return bool(self.frame(self.train[0]).rgba[..., 3].min() < 255)

    @cached_property
    def is_segmented(self) -> bool:
        """Whether the images show a segmented subject on a transparent background."""
        return bool((self.frame(self.train[0]).rgba[..., 3] == 0).mean() > 0.1)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the views' names, cameras, times and splits."""
        digest = hashlib.sha256(f"{len(self.train)} {len(self.val)}".encode())
        for view in self.views:
            camera = view.camera
            values = [*camera.world_to_camera.flat, *camera.intrinsics.flat, camera.width, camera.height, view.time]
            digest.update(view.name.encode() + encode_rounded(values))
        return digest.hexdigest()[:DIGEST_LENGTH]

    @cached_property
    def view_digests(self) -> dict[str, str]:
        """A hash of each view's stored data, by name. It does not depend on file locations or on `DataOptions`."""
        if self.layout in DEMOS:  # generated, and the last bits of its pixels depend on the platform
            return {view.name: f"{self.layout} {view.time:g}" for view in self.views}
        return compute_shot_digests({view.name: self.cache._sources[view.name][0] for view in self.views})

    @cached_property
    def content_digest(self) -> str:
        """A hash of `view_digests` and of the point cloud, which determines the scene's normalization."""
        digest = hashlib.sha256(" ".join(self.view_digests[view.name] for view in self.views).encode())
        digest.update(b"" if self.points is None else encode_rounded(self.points[0]))
        return digest.hexdigest()[:DIGEST_LENGTH]

"""Dense optical flow between consecutive training views, at a reduced resolution."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from fourdgs.data import Capture
from fourdgs.data.calibration.homography import find_dominant_homography, warp_image
from fourdgs.geometry.camera import Camera
from fourdgs.optimisation.handheld.large_motion import estimate_rigid_motions
from fourdgs.optimisation.space import SceneNormalization
from fourdgs.render.conventions import NORMALIZED_CAMERA_DISTANCE

CLIP_PIXEL_COUNT = 4_000_000  # the frames of a long clip are analyzed at a lower resolution,
FRAME_PIXEL_RANGE = (40_000, 130_000)  # within this range
MIN_FLOW_SIDE = 32  # pixels; DIS refuses smaller images
BACKGROUND_CONTRAST = 0.15
MIN_MEAN_CONFIDENCE = 0.6
SELECTION_BLUR = 6.0  # pixels
CONSISTENCY_PIXELS = 1.0  # the forward-backward error at which a flow vector has half its weight


@dataclass(frozen=True, eq=False)
class FlowClip:
    """Cameras and times are normalized. All images have one size."""

    cameras: list[Camera]
    times: np.ndarray  # [F]
    images: list[np.ndarray]  # [H, W, 3] uint8
    flows: dict[tuple[int, int], np.ndarray]  # [H, W, 2] float16, by (source index, target index)

    @staticmethod
    def from_capture(capture: Capture) -> "FlowClip":
        import cv2

        space, views, first = SceneNormalization.from_capture(capture), capture.train, capture.train[0].camera
        pixel_count = np.clip(CLIP_PIXEL_COUNT / len(views), *FRAME_PIXEL_RANGE)
        reduced = first.downscale(max(1.0, math.sqrt(first.width * first.height / pixel_count)))
        size = max(MIN_FLOW_SIDE, reduced.width), max(MIN_FLOW_SIDE, reduced.height)
        capture.prefetch(views)
        images = [cv2.resize(capture.frame(view).rgba[..., :3], size, interpolation=cv2.INTER_AREA) for view in views]
        cameras = [space.camera(view.camera).resized(*size) for view in views]
        return FlowClip(
            cameras, space.time(np.array([view.time for view in views])), images, compute_flows(cameras, images)
        )

    def __len__(self) -> int:
        return len(self.cameras)

    def get_adjacent_indices(self, index: int) -> list[int]:
        return [other for other in (index - 1, index + 1) if 0 <= other < len(self)]

    def get_targets(self, index: int, other: int) -> np.ndarray:
        """Return where [H, W, 2] each pixel center of frame `index` is in the adjacent frame `other`."""
        return get_pixel_centers(*self.images[index].shape[:2]) + self.flows[index, other].astype(np.float32)

    def compute_confidence(self, index: int, other: int) -> np.ndarray:
        """Return [H, W] in [0, 1], from the forward-backward error. It is 0 where the flow leaves the image."""
        return _compute_confidence(self.flows[index, other].astype("f"), self.flows[other, index].astype("f"))

    def average_adjacent(self, index: int, maps: list[np.ndarray]) -> np.ndarray:
        """Return [H, W]: the mean of the adjacent frames' `maps`, sampled along the flow."""
        others = self.get_adjacent_indices(index)
        return np.mean(
            [sample_image(maps[other].astype(np.float32), self.get_targets(index, other)) for other in others], 0
        )

    def focus_flows(self, masks: list[np.ndarray]) -> "FlowClip":
        """Return the clip with flows for the content of `masks`, which the background no longer drags along."""
        images = [
            np.where(mask[..., None], image, 128 + BACKGROUND_CONTRAST * (image - 128.0)).astype(np.uint8)
            for image, mask in zip(self.images, masks, strict=True)
        ]
        return replace(self, flows=compute_flows(self.cameras, images, masks))

    def track_pixels(self, index: int, direction: int, frame_count: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield up to `frame_count` frames after (`direction` 1) or before (-1) `index`, with chained targets."""
        targets = get_pixel_centers(*self.images[index].shape[:2])
        for other in range(index + direction, index + direction * (frame_count + 1), direction):
            if 0 <= other < len(self):
                targets = targets + sample_image(self.flows[other - direction, other].astype(np.float32), targets)
                yield other, targets


def compute_flow(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the flow [H, W, 2] between two RGB images."""
    import cv2

    estimator = cv2.DISOpticalFlow.create(cv2.DISOpticalFlow_PRESET_MEDIUM)
    estimator.setFinestScale(0)
    estimator.setPatchStride(4)
    estimator.setGradientDescentIterations(12)
    estimator.setVariationalRefinementIterations(3)
    return estimator.calc(*(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (source, target)), None)  # type: ignore[call-overload]


def compute_flows(
    cameras: list[Camera], images: list[np.ndarray], masks: list[np.ndarray] | None = None
) -> dict[tuple[int, int], np.ndarray]:
    """Each pair is first aligned by the dominant plane. Where that fails within `masks`, by rigid motions too."""
    import cv2

    def compute_pair_flows(index: int) -> list[np.ndarray]:
        pair, centers = slice(index, index + 2), get_pixel_centers(*images[0].shape[:2])
        matrix = find_dominant_homography(cameras[pair], images[pair], NORMALIZED_CAMERA_DISTANCE)
        flows = _compute_warped_flows(images[pair], matrix)
        if masks is None or not masks[index].any():
            return flows
        if _compute_confidence(*flows)[masks[index]].mean() < MIN_MEAN_CONFIDENCE:
            for matrix in estimate_rigid_motions(images[pair], masks[pair]):
                for side, flow in enumerate(_compute_warped_flows(images[pair], matrix)):
                    errors = [
                        cv2.absdiff(images[index + side], sample_image(images[index + 1 - side], centers + values))
                        for values in (flow, flows[side])
                    ]
                    is_better = (
                        cv2.GaussianBlur(errors[0].sum(2, "f") - errors[1].sum(2, "f"), (0, 0), SELECTION_BLUR) < 0
                    )
                    flows[side][is_better] = flow[is_better]
        return flows

    results = map_in_threads(
        lambda i: [flow.astype(np.float16) for flow in compute_pair_flows(i)], range(len(images) - 1)
    )
    return {(index + side, index + 1 - side): flows[side] for index, flows in enumerate(results) for side in (0, 1)}


def _compute_warped_flows(images: list[np.ndarray], matrix: np.ndarray) -> list[np.ndarray]:
    """Return the flows between two `images` in both directions, starting from the homography `matrix`."""
    import cv2

    centers, flows = get_pixel_centers(*images[0].shape[:2]) - 0.5, []
    for (source, target), homography in ((images, matrix), (images[::-1], np.linalg.pinv(matrix))):
        residual = compute_flow(source, warp_image(target, homography, source.shape))
        flows.append((cv2.perspectiveTransform(centers + residual, homography) - centers).clip(-1e4, 1e4))
    return flows


def _compute_confidence(forward: np.ndarray, backward: np.ndarray) -> np.ndarray:
    targets = get_pixel_centers(*forward.shape[:2]) + forward
    error = forward + sample_image(backward, targets)
    return is_inside(targets) / (1 + (compute_length(error) / CONSISTENCY_PIXELS) ** 2)


def map_in_threads[Result](function: Callable[..., Result], *arguments: Iterable[Any]) -> list[Result]:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(function, *arguments))


@lru_cache(maxsize=2)
def get_pixel_centers(height: int, width: int) -> np.ndarray:
    """[H, W, 2] as (x, y). It is shared: do not modify it."""
    return np.dstack(np.meshgrid(np.arange(width), np.arange(height))).astype(np.float32) + 0.5


def sample_image(image: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Interpolate `image` bilinearly at `pixels` [H, W, 2]."""
    import cv2

    return cv2.remap(image, pixels - np.float32(0.5), None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)  # type: ignore[call-overload]


def is_inside(pixels: np.ndarray) -> np.ndarray:
    """Return whether each of `pixels` [H, W, 2] lies in an image of their own size."""
    x, y = pixels[..., 0], pixels[..., 1]
    return (x >= 0) & (y >= 0) & (x < pixels.shape[1]) & (y < pixels.shape[0])


def compute_length(vectors: np.ndarray) -> np.ndarray:
    """Of `vectors` [..., 2]; several times faster than `np.linalg.norm`."""
    return np.sqrt(vectors[..., 0] ** 2 + vectors[..., 1] ** 2)

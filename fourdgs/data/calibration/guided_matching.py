"""Dense, subpixel tracks between cameras whose poses are approximately known.

SIFT matches little across wide baselines. Warping an image into its partner's view, through the interpolated depth,
removes most of the perspective distortion, and Lucas-Kanade then measures what remains at every corner.
"""

import numpy as np

from fourdgs.data.calibration.depth_interpolation import lift_pixels
from fourdgs.data.calibration.reconstruction import Reconstruction, Tracks

MAX_CORNER_COUNT = 400
MAX_PARTNER_COUNT = 10
MIN_OVERLAP = 0.1  # fraction of the image
MAX_ANGLE_DEGREES = 60.0  # between a point's two rays
GRID_SPACING = 16  # pixels between the samples of the warp
WINDOW_SIZE = 15
MIN_CORRELATION = 0.8
CONTRAST_RADIUS = 6.0  # pixels; standard deviation of the neighborhood in which contrast is normalized
NOISE_LEVEL = 2.0  # 8-bit levels; lower contrast is not amplified


def match_guided(
    reconstruction: Reconstruction, images: list[np.ndarray], partners: dict[int, list[int]] | None = None
) -> Tracks:
    """Return a track for each corner of each registered camera's gray image that is found in another camera.

    With `partners`, only its keys have corners, and each is matched in all the listed cameras that overlap it.
    """
    import cv2

    cameras, images = reconstruction.cameras, [_normalize_contrast(image) for image in images]
    registered = cameras.registered_indices
    rows = [np.empty((0, 4))]
    for index in partners or registered:
        corners = cv2.goodFeaturesToTrack(
            images[index], MAX_CORNER_COUNT, 0.05, max(images[index].shape) / 80, blockSize=5
        )
        if corners is None:
            continue
        corners, size = corners[:, 0], cameras.sizes[index]
        ids = index * MAX_CORNER_COUNT + np.arange(len(corners))
        rows.append(np.column_stack([ids, np.full(len(ids), index), corners + 0.5]))
        # The grid extends one sample beyond the image, since resizing does not extrapolate.
        columns, lines = ((np.arange(-1, length // GRID_SPACING + 2) + 0.5) * GRID_SPACING for length in size)
        grid = np.stack(np.meshgrid(columns, lines), -1)
        surface = lift_pixels(reconstruction, index, grid.reshape(-1, 2))
        surface = cv2.GaussianBlur(surface.reshape(*grid.shape[:2], 3), (0, 0), 1.0).reshape(-1, 3)
        depths = cameras.transform_points(index, surface)[:, 2:]
        surface = cameras.positions[index] + cameras.compute_rays(index, grid.reshape(-1, 2)) * depths
        candidates = _select_partners(reconstruction, index, partners[index] if partners else registered, surface)
        for partner in candidates if partners else candidates[:MAX_PARTNER_COUNT]:
            warp = np.nan_to_num(cameras.project_points(partner, surface) - 0.5, nan=-1e4).clip(-1e4, 1e4)
            warp = cv2.resize(warp.reshape(grid.shape).astype(np.float32), None, fx=GRID_SPACING, fy=GRID_SPACING)
            warp = warp[GRID_SPACING : GRID_SPACING + size[1], GRID_SPACING : GRID_SPACING + size[0]]
            matched, pixels = _align_corners(images[index], images[partner], np.ascontiguousarray(warp), corners)
            rows.append(np.column_stack([ids[matched], np.full(len(matched), partner), pixels + 0.5]))
    table = np.vstack(rows)
    return Tracks.from_observations(table[:, 0], table[:, 1].astype(int), table[:, 2:])


def _normalize_contrast(gray: np.ndarray) -> np.ndarray:
    """Remove the differences of exposure, color balance and vignetting between cameras."""
    import cv2

    image: np.ndarray = cv2.GaussianBlur(gray.astype(np.float32), (0, 0), 0.7)
    image -= cv2.GaussianBlur(image, (0, 0), CONTRAST_RADIUS)
    image /= np.sqrt(cv2.GaussianBlur(np.square(image), (0, 0), CONTRAST_RADIUS) + NOISE_LEVEL**2)
    return (128 + 32 * image).round().clip(0, 255).astype(np.uint8)


def _select_partners(
    reconstruction: Reconstruction, index: int, candidates: list[int], surface: np.ndarray
) -> list[int]:
    """Return the cameras that see `surface` [N, 3] from directions similar to those of camera `index`, best first."""
    cameras, overlaps = reconstruction.cameras, {}
    rays = surface - cameras.positions[index]
    for partner in candidates:
        pixels, partner_rays = cameras.project_points(partner, surface), surface - cameras.positions[partner]
        norms = np.linalg.norm(rays, axis=1) * np.linalg.norm(partner_rays, axis=1)
        is_similar = (rays * partner_rays).sum(1) > np.cos(np.radians(MAX_ANGLE_DEGREES)) * norms
        overlap = (is_similar & ((pixels > 0) & (pixels < cameras.sizes[partner])).all(1)).mean()
        if partner != index and overlap >= MIN_OVERLAP:
            overlaps[partner] = overlap
    return sorted(overlaps, key=overlaps.__getitem__, reverse=True)


def _align_corners(
    image: np.ndarray, partner_image: np.ndarray, warp: np.ndarray, corners: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the `corners` [N, 2] that match, and their pixels in `partner_image`.

    `warp` [H, W, 2] maps `image` approximately to `partner_image`. Pixel centers are at integers, as in OpenCV.
    """
    import cv2

    def sample(values: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        return cv2.remap(values, pixels, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)  # type: ignore[call-overload]

    def is_inside(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return ((pixels > WINDOW_SIZE / 2) & (pixels < np.array(shape[::-1]) - WINDOW_SIZE / 2)).all(1)

    indices = np.flatnonzero(is_inside(sample(warp, corners[None])[0], partner_image.shape))
    if not len(indices):
        return indices, corners[:0]
    warped, corners = sample(partner_image, warp), corners[indices]
    aligned, status, _ = cv2.calcOpticalFlowPyrLK(
        image, warped, corners, corners.copy(), winSize=(WINDOW_SIZE, WINDOW_SIZE), maxLevel=1
    )
    offsets = np.mgrid[:WINDOW_SIZE, :WINDOW_SIZE].reshape(2, -1).T.astype(np.float32) - WINDOW_SIZE // 2
    patches = np.stack([sample(image, corners[:, None] + offsets), sample(warped, aligned[:, None] + offsets)])
    patches = patches - patches.mean(2, keepdims=True, dtype=np.float32)
    correlations = patches.prod(0).sum(1) / np.sqrt(np.square(patches).sum(2).prod(0) + 1e-6)
    pixels = sample(warp, aligned[None])[0]
    is_match = status.ravel().astype(bool) & (correlations > MIN_CORRELATION)
    is_match &= is_inside(aligned, image.shape) & is_inside(pixels, partner_image.shape)
    return indices[is_match], pixels[is_match]

"""The homographies between two cameras that planes parallel to the first one's image induce."""

import numpy as np

from fourdgs.geometry.camera import Camera

TO_PIXEL_CENTERS = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
THUMBNAIL_SIDE = 48
DISTANCE_FACTORS = np.geomspace(0.25, 16, 28)


def get_infinite_homography(source: Camera, target: Camera) -> tuple[np.ndarray, np.ndarray]:
    """Return the homography [3, 3] of the plane at infinity, and the epipole [3] in `target`."""
    to_pixels = target.intrinsics @ target.rotation
    homography = to_pixels @ source.rotation.T @ np.linalg.inv(source.intrinsics)
    return homography, to_pixels @ (source.position - target.position)


def get_homography(source: Camera, target: Camera, inverse_depth: np.ndarray | float) -> np.ndarray:
    """Return [..., 3, 3] for `inverse_depth` [...]. Pixel centers are at integers, as in OpenCV."""
    homography, epipole = get_infinite_homography(source, target)
    matrix = homography + np.multiply.outer(inverse_depth, np.outer(epipole, (0, 0, 1)))
    return np.linalg.solve(TO_PIXEL_CENTERS, matrix) @ TO_PIXEL_CENTERS


def warp_image(image: np.ndarray, matrix: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Sample `image` where `matrix` maps each pixel of an image of `shape`."""
    import cv2

    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpPerspective(image, matrix, shape[1::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)


def find_dominant_homography(cameras: list[Camera], images: list[np.ndarray], distance: float) -> np.ndarray:
    """Return [3, 3] of the plane that best aligns two `images`, within a wide range around `distance`."""
    import cv2

    small = [camera.downscale(max(1, min(camera.width, camera.height) / THUMBNAIL_SIDE)) for camera in cameras]
    source, target = (
        cv2.resize(image, (camera.width, camera.height), interpolation=cv2.INTER_AREA)
        for camera, image in zip(small, images, strict=True)
    )
    inverse_depths = 1 / (distance * DISTANCE_FACTORS)
    matrices = get_homography(small[0], small[1], inverse_depths)
    errors = [cv2.norm(source, warp_image(target, matrix, source.shape), cv2.NORM_L1) for matrix in matrices]
    return get_homography(cameras[0], cameras[1], inverse_depths[np.argmin(errors)])

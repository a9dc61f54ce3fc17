"""Flow for a subject that moves or turns too far between two frames for a local method."""

import numpy as np

MATCH_RATIO = 0.85
MAX_MATCH_ERROR, MIN_INLIER_COUNT = 3.0, 6  # pixels; matches
MAX_HYPOTHESIS_COUNT = 2
SCALE_RANGE = 0.7, 1.4


def estimate_rigid_motions(images: list[np.ndarray], masks: list[np.ndarray]) -> list[np.ndarray]:
    """Return homographies [3, 3] that may each align a part of the first of two `masks` with the second."""
    return [*_match_features(images, masks), *_match_silhouettes(masks)]


def _match_silhouettes(masks: list[np.ndarray]) -> list[np.ndarray]:
    """Align the centroids and the principal axes."""
    import cv2

    if not all(mask.any() for mask in masks):
        return []
    moments = [cv2.moments(mask.view(np.uint8)) for mask in masks]
    source, target = (np.array([values["m10"], values["m01"]]) / values["m00"] for values in moments)
    axes = [complex(values["mu20"] - values["mu02"], 2 * values["mu11"]) for values in moments]
    matrix = cv2.getRotationMatrix2D(source.tolist(), float(np.angle(axes[0] * axes[1].conjugate(), deg=True)) / 2, 1)
    matrix[:, 2] += target - source
    return [np.vstack([matrix, (0, 0, 1)])]


def _match_features(images: list[np.ndarray], masks: list[np.ndarray]) -> list[np.ndarray]:
    """Fit similarities to SIFT matches."""
    import cv2

    detector = cv2.SIFT.create(contrastThreshold=0.015)
    (source_points, source), (target_points, target) = (
        detector.detectAndCompute(image, mask.view(np.uint8)) for image, mask in zip(images, masks, strict=True)
    )
    if min(len(source_points), len(target_points)) < MIN_INLIER_COUNT:
        return []
    pairs = np.array(
        [
            (source_points[best.queryIdx].pt, target_points[best.trainIdx].pt)
            for best, second in cv2.BFMatcher().knnMatch(source, target, 2)
            if best.distance < MATCH_RATIO * second.distance
        ]
    )
    matrices: list[np.ndarray] = []
    while len(matrices) < MAX_HYPOTHESIS_COUNT and len(pairs) >= MIN_INLIER_COUNT:
        matrix, is_inlier = cv2.estimateAffinePartial2D(
            pairs[:, 0].copy(), pairs[:, 1].copy(), ransacReprojThreshold=MAX_MATCH_ERROR
        )
        if is_inlier.sum() < MIN_INLIER_COUNT or not SCALE_RANGE[0] < np.linalg.norm(matrix[0, :2]) < SCALE_RANGE[1]:
            break
        matrices.append(np.vstack([matrix, (0, 0, 1)]))
        pairs = pairs[is_inlier.ravel() == 0]
    return matrices

"""The image loss."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from fourdgs.validation import Fraction, NonNegativeFloat, Validated

if TYPE_CHECKING:
    from torch import Tensor

SSIM_C1, SSIM_C2 = 0.01**2, 0.03**2
WINDOW = 4
SATURATED = 254.5 / 255  # above this a target is clipped, and displays clip anything brighter


class Loss(Protocol):
    def __call__(self, prediction: "Tensor", target: "Tensor", step: int) -> "Tensor":
        """A differentiable scalar from two [H, W, 3] images."""


def compute_ssim(mean_x: Any, mean_y: Any, mean_squares: Any, mean_product: Any) -> Any:
    """SSIM from a window's means of x, y, x^2 + y^2 and x * y."""
    product, squares = mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
    agreement = (2 * product + SSIM_C1) * (2 * (mean_product - product) + SSIM_C2)
    return agreement / ((squares + SSIM_C1) * (mean_squares - squares + SSIM_C2))


def mask_saturated_pixels(prediction: "Tensor", target: "Tensor") -> "Tensor":
    return target.where((prediction > target) & (target > SATURATED), prediction)


def get_window_shift(step: int) -> tuple[int, int]:
    """How far left of and above the image the grid of windows starts."""
    return step % WINDOW, step // WINDOW % WINDOW


@dataclass(frozen=True)
class PhotometricLoss(Validated):
    """L1 and L2, plus D-SSIM over square windows that do not overlap.

    The grid of windows shifts every step, so on average this is SSIM with a sliding window. No window crosses a
    tile, which lets a renderer rasterize, score and backpropagate each tile while it is in the cache.
    """

    ssim_weight: Fraction = 0.2
    l2_weight: NonNegativeFloat = 6.0  # SSIM forgives errors at edges, which is where a misplaced motion shows

    def __call__(self, prediction: "Tensor", target: "Tensor", step: int) -> "Tensor":
        from torch.nn.functional import avg_pool2d, pad

        left, top = get_window_shift(step)
        height, width, _ = target.shape
        border = (left, -(left + width) % WINDOW, top, -(top + height) % WINDOW)
        prediction = mask_saturated_pixels(prediction, target)
        x, y = (pad(image.permute(2, 0, 1), border) for image in (prediction, target))
        ssim = compute_ssim(*(avg_pool2d(moment, WINDOW) for moment in (x, y, x * x + y * y, x * y)))
        total = (1 - self.ssim_weight) * (x - y).abs().sum() + self.ssim_weight * WINDOW**2 * (1 - ssim).sum()
        return (total + self.l2_weight * (x - y).square().sum()) / target.numel()

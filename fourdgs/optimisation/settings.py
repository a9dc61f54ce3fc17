"""The hyperparameters. Importable without torch, so that configuration errors and help come at once.

Schedules are fractions of the step budget. Lengths are in units of a quarter of the cameras' distance from the
subject, and times in units of the clip, so no setting depends on a capture's scale or clock. A capture's size is the
side of one square picture that would hold all its training pixels: 9,800 for 150 frames of 800x800.
"""

from dataclasses import dataclass
from typing import Annotated

from fourdgs.errors import InputError
from fourdgs.validation import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveFraction,
    PositiveInt,
    Range,
    Validated,
)

TIME_UNIT_FRAMES = 30  # of MultiView
MAX_GAUSSIAN_COUNT = 50_000_000  # training takes about 2 kB for each
GaussianCount = Annotated[int, Range(ge=1, le=MAX_GAUSSIAN_COUNT)]


@dataclass(frozen=True)
class Linear(Validated):
    """Gaussians that move in straight lines and fade in and out."""

    effort: PositiveFloat = 1.2  # the default budget, in steps for each unit of the capture's size
    density: PositiveFloat = 5.0  # the most Gaussians for each unit of the capture's size; twice that without alpha
    max_gaussians: GaussianCount | None = None  # overrides density; gsplat's cap_max
    sh_degree: Annotated[int, Range(ge=0, le=3)] = 3

    initial_share: Fraction = 0.4  # of the most Gaussians
    initial_points: GaussianCount | None = None  # in place of initial_share
    initial_box: PositiveFloat | None = None  # half the side of a cube of random points, in place of the capture's
    initial_time_scale: PositiveFloat = 0.15
    # With one moving camera, the coarse stage fits tracks outward from the middle of the clip. They give the linear
    # model its first velocities.
    guided: bool = True

    coarse_until: Fraction = 0.3  # the coarse stage shrinks images to about coarse_size pixels a side
    coarse_size: PositiveInt = 200
    coarse_share: PositiveFraction = 0.7  # of the most Gaussians
    sampled_until: Fraction = 0.95  # until then, a step takes about sampled_size^2 evenly spaced pixels of the image
    sampled_size: PositiveInt = 360
    random_background_until: Fraction = 1.0  # a random colour stands behind the scene, so that alpha counts
    sh_from: Fraction = 0.35
    sh_decay: Annotated[float, Range(ge=0, le=10)] = 0.0  # AdamW's weight decay, times the square of the band
    sh_rounding_from: Fraction = 0.8  # harmonics are rounded to the file's bytes from here on, band by band

    # a temporal deviation spans at least this many, so no Gaussian serves just one
    fewest_views: NonNegativeFloat = 4.0
    velocity_gain: NonNegativeFloat = 1.0  # times the optimizer's velocity rate
    coherence: NonNegativeFloat = 0.05  # smoothing toward neighbors' velocities, as a fraction of the learning rate

    ALLOWS_NONE = True


@dataclass(frozen=True)
class MultiView(Linear):
    """The linear model for a rig's videos: static Gaussians for what never changes, and brief ones for the rest.

    Its times are in units of TIME_UNIT_FRAMES, and its budgets are linear in the number of frames.
    """

    sh_degree: Annotated[int, Range(ge=0, le=3)] = 0  # a few dozen directions are too few to fit harmonics
    coarse_until: Fraction = 0.15
    sampled_until: Fraction = 1.0
    sampled_size: PositiveInt = 280
    velocity_gain: NonNegativeFloat = 4.0
    coherence: NonNegativeFloat = 0.0

    time_center_gain: NonNegativeFloat = 0.25  # times the optimizer's rate
    split_frames: PositiveFloat = 2.0  # a Gaussian with a larger temporal deviation may be split in time
    seeding_rounds: Annotated[int, Range(ge=0, le=100)] = (
        7  # searches for missing static detail, spread over the middle of the run
    )
    # On a CPU, one step in this many takes the whole image, and the others only the pixels around what moves. By
    # default it rises with the number of frames, so that static content gets about the same number of steps.
    full_image_interval: PositiveInt | None = None


@dataclass(frozen=True)
class Handheld(MultiView):
    """The same two kinds of Gaussian for real footage from one moving camera, separated by optical flow."""

    effort: PositiveFloat = 2.6
    sh_degree: Annotated[int, Range(ge=0, le=3)] = 2
    initial_share: Fraction = 0.7  # of the most static Gaussians
    coarse_until: Fraction = 0.05
    sh_from: Fraction = 0.3
    sh_rounding_from: Fraction = 0.9
    fewest_views: NonNegativeFloat = 0.0
    velocity_gain: NonNegativeFloat = 1.0
    time_center_gain: NonNegativeFloat = 0.0
    seeding_rounds: Annotated[int, Range(ge=0, le=100)] = 0

    static_until: Annotated[float, Range(gt=0, le=0.5)] = 0.3  # until then, only static content is trained
    density_gain: PositiveFloat = 12.4  # times density, since each frame has dynamic Gaussians of its own
    shape_gain: NonNegativeFloat = 0.3  # times a dynamic Gaussian's scale rate; squared, its rotation rate
    sh_gain: NonNegativeFloat = 10.0  # times the optimizer's rate, for static Gaussians; the others have no harmonics
    # Times the horizon of Adam's second moment. With a short one, what the subject hides follows its tiny gradients.
    moment_gain: Annotated[float, Range(ge=1, le=1000)] = 20.0
    time_scale_gain: NonNegativeFloat = 0.0  # times the optimizer's rate
    pose_rate: NonNegativeFloat | None = None  # of each frame's pose; by default only without bundle adjustment
    exposure_rate: NonNegativeFloat = 2e-3  # of each frame's color gain


@dataclass(frozen=True)
class Tracked(Linear):
    """The same Gaussians, carried by rigid clusters."""

    effort: PositiveFloat = 2.6
    density: PositiveFloat = 4.5
    initial_share: Fraction = 0.08
    initial_time_scale: PositiveFloat = 0.7
    coarse_share: PositiveFraction = 0.12
    sh_decay: Annotated[float, Range(ge=0, le=10)] = 0.1
    fewest_views: NonNegativeFloat = 8.0
    velocity_gain: NonNegativeFloat = 0.2
    coherence: NonNegativeFloat = 0.0

    clusters: Annotated[int, Range(ge=1, le=16_384)] = 384
    # Over all tracks; each takes 64 bytes in the file. By default it follows the most Gaussians.
    max_keyframes: NonNegativeInt | None = None
    still_until: Fraction = 0.08  # of the coarse stage: nothing moves yet, and only the middle of the clip is used
    spread_until: Fraction = 0.8  # of the coarse stage: the span in use grows to the whole clip
    rebind_until: Fraction = 0.6  # Gaussians change to the nearest cluster
    rigidity: NonNegativeFloat = 0.05  # the weight of the as-rigid-as-possible (ARAP) penalty on neighboring clusters
    stillness: NonNegativeFloat = 0.05  # the penalty on small motions
    field_width: Annotated[int, Range(ge=0, le=2_048)] = 96
    time_octaves: Annotated[int, Range(ge=1, le=20)] = 5
    field_rate: PositiveFloat = 1.5e-3
    field_decay: NonNegativeFloat = 0.005  # the final learning rate, as a fraction of the first

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.field_width % 2 or self.field_width < 2 * self.time_octaves + 8:
            raise InputError(f"field_width must be even and at least 2 * time_octaves + 8, not {self.field_width}")


@dataclass(frozen=True)
class AdamSettings(Validated):
    """Each `*_rate` is a learning rate."""

    position_rate: NonNegativeFloat = 3e-3
    position_decay: PositiveFraction = 0.005  # the final learning rate, as a fraction of the first
    velocity_rate: NonNegativeFloat = 5e-3
    velocity_decay: PositiveFraction = 0.1
    color_rate: NonNegativeFloat = 1.5e-2
    sh_rate: NonNegativeFloat = 2e-3
    scale_rate: NonNegativeFloat = 1.5e-2
    rotation_rate: NonNegativeFloat = 8e-3
    opacity_rate: NonNegativeFloat = 5e-2
    time_center_rate: NonNegativeFloat = 3e-3
    time_scale_rate: NonNegativeFloat = 1.5e-2
    decay_from: Fraction = 0.7  # the other rates fall from here on,
    final_decay: PositiveFraction = 0.1  # to this share
    # The decay of the second moment. A Gaussian's gradient falls tenfold as it is split, and with the usual 0.999 its
    # steps would stay too short for thousands of views.
    beta2: Annotated[float, Range(ge=0.9, le=0.9999)] = 0.98
    opacity_penalty: NonNegativeFloat = 3e-4  # times the mean opacity; it clears away what no camera needs
    # times the Gaussians over a mean pixel; a haze of large ones would slow each step
    overdraw_penalty: NonNegativeFloat = 3e-5

    ALLOWS_NONE = True

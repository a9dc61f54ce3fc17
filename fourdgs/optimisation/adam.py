"""Each column's learning rate, bounds and penalties through a run."""

import math

import numpy as np

from fourdgs.geometry.harmonics import SH_LIMIT
from fourdgs.kernels.adam import AdamHyperparameters
from fourdgs.optimisation.schedule import compute_ramp
from fourdgs.optimisation.settings import AdamSettings, Handheld, Linear, MultiView
from fourdgs.optimisation.sh_quantization import get_quantization_progress
from fourdgs.scene import columns
from fourdgs.scene.timing import NEVER_FADES

BETA1 = 0.9  # the decay of Adam's first moment
BAND_DELAY = 0.05  # of the run, between switching on one band of harmonics and the next
MAX_OPACITY_RAW = 6.5  # just short of where renderers cap alpha and its gradient ends
LOG_SCALE_RANGE = (math.log(1e-4), math.log(20))
MAX_TIME_SCALE_RAW = math.log(1e3)


def compute_hyperparameters(
    settings: AdamSettings,
    model: Linear,
    count: int,
    step: int,
    progress: float,
    min_time_scale: float | None,
    time_unit: float = 1.0,
) -> np.ndarray:
    """[fields of AdamHyperparameters, 64]. With no `min_time_scale`, velocities and lifetimes stay as they are."""
    learns_time = min_time_scale is not None
    values = np.zeros((len(AdamHyperparameters._fields), columns.WIDTH), np.float32)
    hyperparameters = AdamHyperparameters(*values)
    hyperparameters.lr[columns.QUATERNION] = settings.rotation_rate
    hyperparameters.lr[columns.LOG_SCALE] = settings.scale_rate
    hyperparameters.lr[columns.OPACITY_RAW] = settings.opacity_rate
    hyperparameters.lr[columns.TIME_CENTER] = settings.time_center_rate * learns_time
    hyperparameters.lr[columns.TIME_SCALE_RAW] = settings.time_scale_rate * learns_time
    hyperparameters.lr[columns.COLOR] = settings.color_rate
    channels = hyperparameters.lr[columns.APPEARANCE].reshape(3, columns.GROUP)
    channel_decays = hyperparameters.weight_decay[columns.APPEARANCE].reshape(3, columns.GROUP)
    for band in range(1, model.sh_degree + 1):
        channel_decays[:, band**2 : (band + 1) ** 2] = model.sh_decay * band**2
        if model.sh_from + BAND_DELAY * (band - 1) <= progress < get_quantization_progress(model, band):
            channels[:, band**2 : (band + 1) ** 2] = settings.sh_rate
    hyperparameters.lr[:] *= settings.final_decay ** compute_ramp(progress, settings.decay_from, 1)
    hyperparameters.lr[columns.POSITION] = settings.position_rate * settings.position_decay**progress
    hyperparameters.lr[columns.VELOCITY] = (
        settings.velocity_rate * model.velocity_gain * settings.velocity_decay**progress * learns_time
    )

    # The file's own limits hold all along, so that export clips nothing.
    hyperparameters.min_value[:], hyperparameters.max_value[:] = -np.inf, np.inf
    hyperparameters.min_value[columns.APPEARANCE], hyperparameters.max_value[columns.APPEARANCE] = -SH_LIMIT, SH_LIMIT
    hyperparameters.min_value[columns.COLOR], hyperparameters.max_value[columns.COLOR] = 0, 1
    hyperparameters.min_value[columns.LOG_SCALE], hyperparameters.max_value[columns.LOG_SCALE] = LOG_SCALE_RANGE
    hyperparameters.max_value[columns.OPACITY_RAW] = MAX_OPACITY_RAW
    if min_time_scale is not None:
        hyperparameters.min_value[columns.TIME_SCALE_RAW], hyperparameters.max_value[columns.TIME_SCALE_RAW] = (
            math.log(min_time_scale),
            MAX_TIME_SCALE_RAW,
        )

    hyperparameters.static_lr[:] = hyperparameters.lr
    if isinstance(model, MultiView):
        hyperparameters.lr[columns.VELOCITY] /= time_unit
        hyperparameters.lr[columns.TIME_CENTER] *= model.time_center_gain * time_unit
        for temporal_columns in (columns.VELOCITY, columns.TIME_CENTER, columns.TIME_SCALE_RAW):
            hyperparameters.static_lr[temporal_columns] = 0
        hyperparameters.max_value[columns.TIME_SCALE_RAW] = NEVER_FADES
    if isinstance(model, Handheld):
        hyperparameters.lr[columns.TIME_SCALE_RAW] *= model.time_scale_gain
        hyperparameters.lr[columns.LOG_SCALE] *= model.shape_gain
        hyperparameters.lr[columns.QUATERNION] *= model.shape_gain**2  # a slight turn shows a seed's long axis
        is_harmonic = np.zeros(columns.WIDTH, bool)
        is_harmonic[columns.APPEARANCE], is_harmonic[columns.COLOR] = True, False
        hyperparameters.lr[is_harmonic] = 0  # a brief Gaussian is seen from one direction
        hyperparameters.static_lr[is_harmonic] *= model.sh_gain

    hyperparameters.sigmoid_penalty[columns.OPACITY_RAW] = settings.opacity_penalty / count
    beta2 = 1 - (1 - settings.beta2) / model.moment_gain if isinstance(model, Handheld) else settings.beta2
    lerp_weights = get_lerp_weights(step, beta2)
    hyperparameters.exp_avg_lerp_weight[:], hyperparameters.exp_avg_sq_lerp_weight[:] = lerp_weights
    return values


def get_lerp_weights(step: int, beta2: float = 0.999) -> list[float]:
    """The newest gradient's weight in each of Adam's moving averages, with bias correction."""
    return [(1 - beta) / (1 - beta ** (step + 1)) for beta in (BETA1, beta2)]

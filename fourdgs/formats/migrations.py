"""Checkpoint migrations, each from one format version to the next."""

from typing import Any

import torch


def _migrate_from_version_1(contents: dict[str, Any]) -> None:
    """Add the deformation optimizer's accumulated gradient, and pack each node's moving averages into 8 floats."""
    fit = contents.get("fit")
    if isinstance(fit, dict) and (motion := fit.get("motion")):
        motion["field"]["optimizer.pending"] = torch.zeros_like(motion["field"]["weights"])
        motion["usual"] = motion["usual"][:, [0, 1, 2, 3, 4, 5, 8, 7]]


_VERSION_3_KEYS = {
    "first_moment": "exp_avg",
    "second_moment": "exp_avg_sq",
    "node": "node_indices",
    "rest": "canonical_positions",
    "usual": "output_ema",
    "ends": "edge_index",
    "edges": "edge_state",
    "waves": "fourier_frequencies",
    "optimizer.pending": "optimizer.accumulated_grad",
    "optimizer.first": "optimizer.exp_avg",
    "optimizer.second": "optimizer.exp_avg_sq",
}


def _rename_keys(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    return {_VERSION_3_KEYS.get(key, key): _rename_keys(value) for key, value in node.items()}


def _migrate_from_version_2(contents: dict[str, Any]) -> None:
    """Rename the training state's keys, and store the rigid clusters as a component's state."""
    if isinstance(fit := contents.get("fit"), dict) and "table" in fit:
        fit = contents["fit"] = _rename_keys(fit)
        fit["components"] = {"deformation": {"module": {"_extra_state": fit.pop("motion")}, "optimizer": {}}}
        fit["identity"] = {"model.has_tracks": fit.pop("tracked")}
        fit.setdefault("near_distance", None)


RELU_GAIN = 1e6  # at this gain, the deformation network's activation equals ReLU to within rounding


def _migrate_from_version_3(contents: dict[str, Any]) -> None:
    """Add the activation's gain to the deformation network, which was trained with ReLU."""
    state: Any = contents
    for key in ("fit", "components", "deformation", "module", "_extra_state"):
        state = state.get(key) if isinstance(state, dict) else None
    if isinstance(state, dict) and {"field", "canonical_positions"} <= state.keys():
        state["activation_gain"] = RELU_GAIN


# Each modifies its argument in place.
MIGRATIONS = {1: _migrate_from_version_1, 2: _migrate_from_version_2, 3: _migrate_from_version_3}

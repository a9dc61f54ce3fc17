"""The settings that a stored run was trained with but does not record."""

from typing import Any

TARGET = "_target_"
MULTI_COMPONENT_GROUPS = ("corrections", "regularizers", "constraints")  # each maps names to components

# By class name, the value of a key in runs that do not record it. Add an entry with each new key, holding the value
# that reproduces the earlier behavior, and with each changed default of Linear or Tracked, holding the old default.
# The other models take the entries of Linear too.
IMPLICIT_VALUES: dict[str, dict[str, Any]] = {
    "DataOptions": {"synchronize": False, "matte": False},
    "Linear": {"sh_decay": 0.0},
    "Tracked": {"effort": 2.8, "density": 3.8, "clusters": 768, "max_keyframes": 20_000, "field_rate": 1e-3},
    "Handheld": {
        "sh_gain": 1.0,
        "shape_gain": 1.0,
        "moment_gain": 1.0,
        "sh_from": 0.35,
        "sh_rounding_from": 0.8,
        "effort": 1.2,
        "density": 40.0,
        "density_gain": 1.0,
        "pose_rate": 1e-4,
    },
    "AdamSettings": {"overdraw_penalty": 0.0, "beta2": 0.999},
    "GradientDensification": {},
    "TimeOffset": {"only_synchronized": False},
}

# The components of a run whose config predates these groups.
IMPLICIT_GROUPS = {
    "corrections": {"color": {TARGET: "fourdgs.ColorCorrection", "only_rigs": True}},
    "constraints": {
        "velocity_smoothing": {TARGET: "fourdgs.VelocitySmoothing"},
        "sh_quantization": {TARGET: "fourdgs.ShQuantization"},
    },
}


def get_component_name(node: dict[str, Any]) -> str:
    """Return the node's `_target_`, without the module path if it is built in, so that built-in classes can move."""
    target = str(node.get(TARGET))
    return f"fourdgs.{target.rpartition('.')[2]}" if target.startswith("fourdgs.") else target


def add_implicit_values(node: Any) -> Any:
    """Return a stored config, or a node of one, with `IMPLICIT_VALUES` in place of the keys that it lacks."""
    if not isinstance(node, dict):
        return node
    name = get_component_name(node)
    class_name = name.removeprefix("fourdgs.") if name.startswith("fourdgs.") else ""
    inherited_values = IMPLICIT_VALUES["Linear"] if class_name in ("Tracked", "MultiView", "Handheld") else {}
    children = {key: add_implicit_values(value) for key, value in node.items()}
    implicit_values = inherited_values | IMPLICIT_VALUES.get(class_name, {})
    return children | {key: value for key, value in implicit_values.items() if key not in children}


def get_resolved_model(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the config node of the model that a run under `model=auto` selected, with the values that it used."""
    identity = checkpoint["fit"]["identity"]
    values = {key: value for key, value in checkpoint["config"]["model"].items() if value is not None}
    values |= {key.removeprefix("model."): value for key, value in identity.items() if key.startswith("model.")}
    implicit_class_name = "Tracked" if values.pop("has_tracks") else "Linear"
    return add_implicit_values(values | {TARGET: f"fourdgs.{identity.get('model', implicit_class_name)}"})

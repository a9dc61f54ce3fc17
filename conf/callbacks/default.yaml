defaults:
  - minimal

snapshots:
  _target_: fourdgs.training.callbacks.Snapshots
animation:
  _target_: fourdgs.training.callbacks.Animation
orbit:
  _target_: fourdgs.training.callbacks.Orbit

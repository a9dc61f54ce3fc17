tensorboard:
  _target_: fourdgs.training.dashboards.TensorBoard

wandb:
  _target_: fourdgs.training.dashboards.Wandb

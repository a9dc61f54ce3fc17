csv:
  _target_: fourdgs.training.dashboards.Csv

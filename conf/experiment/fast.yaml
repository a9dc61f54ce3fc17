# @package _global_
# Faster training, at lower quality.
model:
  effort: 0.8
  density: 3.0
  sampled_until: 1.0

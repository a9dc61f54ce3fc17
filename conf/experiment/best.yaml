# @package _global_
# More steps, more Gaussians and a larger file, for the highest quality.
defaults:
  - override /export: fine

model:
  effort: 4.5
  density: 9.0
  sampled_until: 0.9
densification:
  threshold: 1e-4

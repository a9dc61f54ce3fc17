# @package _global_
# Checks that the loss decreases. On a D-NeRF scene this is six training images at 32x32.
defaults:
  - override /model: linear

data:
  downscale: 25
  stride: 25
model:
  initial_points: 256
  sh_degree: 0
loss:
  l2_weight: 2.0 # it is judged by L1
optimizer:
  position_rate: 0.005
  color_rate: 0.025
  velocity_rate: 0.01
densification:
  end: 0.0
trainer:
  max_steps: 120

# @package _global_
# The plain 3DGS recipe with linear motion and temporal opacity, as a baseline: 0.8 L1 + 0.2 D-SSIM on a fixed
# background, random initial points, and every pixel at native size. Lengths are normalized so that the cameras are 4
# from the subject, and 3DGS's scene extent (1.1 times the radius of the cameras) is taken as 4.4.
#
# These differ from 3DGS, and no key changes them:
# - The loss's SSIM uses uniform 4x4 windows on a shifting grid, not an 11x11 Gaussian window. A render may be brighter
#   than a saturated target at no cost.
# - Adam updates only the Gaussians that are visible in the step's view.
# - Parameters are clamped: base color to [0, 1], SH to the file's range, and scale and opacity to wide limits. A
#   temporal standard deviation is at least 0.4 frames.
# - Densification runs every 300 steps, not 100. It prunes by peak opacity over the clip, and never by size.
# - Opacity is reset to 0.05, not 0.01, and Adam's moments are kept. There is no extra reset on a white background.
# - SH bands start 1,500 steps apart, not 1,000.
# - On a capture without alpha, the near plane is estimated, and Gaussians that tint a fixed camera from close by are
#   removed.
defaults:
  - override /model: linear
  - override /corrections: none
  - override /constraints: none

model:
  initial_points: 20000
  initial_box: 1.3
  initial_time_scale: 0.15
  max_gaussians: 100000
  guided: false
  coarse_until: 0.0
  coarse_share: 1.0
  sampled_until: 0.0
  random_background_until: 0.0
  sh_from: 0.0333 # step 1,000
  sh_rounding_from: 1.0 # no band is frozen
  fewest_views: 0.0
  coherence: 0.0
loss:
  ssim_weight: 0.2
  l2_weight: 0.0
optimizer:
  position_rate: 7.04e-4 # 1.6e-4 times the extent
  position_decay: 0.01
  color_rate: 7.05e-4 # 2.5e-3 times 0.2821, the degree-0 SH basis function, because the base color is RGB
  sh_rate: 1.25e-4 # 2.5e-3 / 20
  scale_rate: 5e-3
  rotation_rate: 1e-3
  opacity_rate: 5e-2
  velocity_rate: 4.4e-3 # 1e-3 times the extent
  velocity_decay: 1.0
  time_center_rate: 1e-3
  time_scale_rate: 5e-3
  final_decay: 1.0
  beta2: 0.999
  opacity_penalty: 0.0
  overdraw_penalty: 0.0
densification:
  start: 0.0167 # step 500
  end: 0.5
  threshold: 2e-4
  growth: 1.0 # only max_gaussians limits the count
  min_opacity: 0.005
  split_size: 0.044 # 0.01 times the extent
  reset_every: 0.1
  reset_until: 0.45
trainer:
  max_steps: 30000
callbacks:
  checkpoints:
    every_n_steps: 1000

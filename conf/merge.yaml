# Join the segments of a long clip, or combine scenes that share a time span, into one seekable .4dgs file.
#   fourdgs merge sources=[A,B,C] output=clip.4dgs
defaults:
  - hydra/shared
  - _self_
  - export: default
  - renderer: auto

sources: ???  # scene files, run directories, or the directory of a sweep over segments
output: ???
combine: false  # true: the sources play at the same time, in one world

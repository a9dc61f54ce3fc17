_target_: fourdgs.data.DataOptions
layout: demo_rig

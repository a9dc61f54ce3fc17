_target_: fourdgs.data.DataOptions
layout: neural3d

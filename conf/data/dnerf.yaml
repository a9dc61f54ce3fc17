_target_: fourdgs.data.DataOptions
layout: dnerf

_target_: fourdgs.data.DataOptions

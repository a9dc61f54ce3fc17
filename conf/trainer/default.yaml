_target_: fourdgs.training.options.TrainerOptions

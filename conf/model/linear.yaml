_target_: fourdgs.optimisation.settings.Linear

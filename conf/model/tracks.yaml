_target_: fourdgs.optimisation.settings.Tracked

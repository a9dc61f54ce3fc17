_target_: fourdgs.optimisation.settings.AdamSettings

_target_: fourdgs.training.auto_model.AutoModel

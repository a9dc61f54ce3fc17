_target_: fourdgs.losses.PhotometricLoss

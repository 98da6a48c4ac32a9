_target_: metalearn.models.Policy
hidden: [100, 100]
activation: relu

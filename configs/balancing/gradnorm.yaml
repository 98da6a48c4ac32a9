_target_: metalearn.GradNorm
alpha: 1.5
lr: 0.025
shared: null  # a parameter of the model; null: the last matrix before the head

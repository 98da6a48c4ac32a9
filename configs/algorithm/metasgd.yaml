_target_: metalearn.MetaSGD
lr: ${suggested.lr}
steps: ${suggested.steps}
eval_steps: null  # as in training: what was learnt for those steps often diverges over more

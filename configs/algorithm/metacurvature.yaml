_target_: metalearn.MetaCurvature
lr: ${suggested.lr}
steps: ${suggested.steps}
eval_steps: null  # as in training: what was learnt for those steps often diverges over more

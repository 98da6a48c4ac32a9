_target_: metalearn.MAML
lr: 0.01
steps: 1
eval_steps: null  # null: as in training
first_order: false
loss: null  # a function's import path; null: cross-entropy for classes, else mean squared error

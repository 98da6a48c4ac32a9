# @package _global_
algorithm:
  _target_: metalearn.rl.MAMLVPG
  lr: ${suggested.lr}
  steps: ${suggested.steps}
  eval_steps: ${suggested.eval_steps}
  rollouts: ${suggested.rollouts}
  eval_rollouts: ${suggested.eval_rollouts}
  estimator: ${suggested.estimator}
  discount: ${suggested.discount}
  bootstrap: ${suggested.bootstrap}
  entropy_penalty: ${suggested.entropy_penalty}
  extra_step_scale: ${suggested.extra_step_scale}
  extra_step_decay: ${suggested.extra_step_decay}
  start_weight: ${suggested.start_weight}
  entropy_bonus: ${suggested.entropy_bonus}
  gae_lambda: 1.0
  e_maml: 0.0
  learn_rates: false
optimizer:
  lr: 0.005  # ProMP takes five steps on a batch, and this method one

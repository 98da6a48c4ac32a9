_target_: metalearn.rl.ProMP
lr: ${suggested.lr}
steps: ${suggested.steps}
eval_steps: ${suggested.eval_steps}
rollouts: ${suggested.rollouts}
eval_rollouts: ${suggested.eval_rollouts}
estimator: ratio  # score | ratio | dice
e_maml: 0.0
learn_rates: false
discount: 0.99
gae_lambda: 1.0
epochs: 5
clip_ratio: 0.3
kl_penalty: 0.0005

defaults:
  - _self_
  - data: sinusoid
  - model: mlp
  - optimizer: adam
  - scheduler: constant
  - algorithm: maml
  - execution: auto
  - pruning: none
  - balancing: none
  - experiment: sinusoid
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0          # initial weights and training tasks
run_dir: null    # null: a new folder in runs/EXPERIMENT/
resume: false
init_from: null  # a run whose best weights to start from
backbone_lr: null  # the outer rate of a pretrained model's tuned blocks; null: optimizer.lr

data:
  split_seed: 0  # which classes are held out
  eval_seed: 0   # validation and test tasks

# What suits the problem. A recipe sets these, and each group's file reads those that apply to it.
suggested:
  lr: 0.01          # for a few steps of plain gradient descent
  gentle_lr: 0.01   # for many
  context_lr: 1.0   # for a context, whose gradient is far smaller
  steps: 1
  eval_steps: null  # null: as in training
  meta_batch: 25
  ample_shots: null  # training shots that the data can spare; null: as in the test
  adam_lr: 0.001    # the outer rate
  weight_decay: 0.01  # of adamw
  batch_norm: transductive
  distance_scale: 1.0  # these two are for ProtoNet and ProtoMAML
  learn_scale: false
  learn_rates: false  # and these two for ProtoMAML
  adapt: null
  skip: false       # whether the MLP's head also gets the inputs
  prior_scale: 1.0  # of ALPaCA
  views: null       # of each training image
  channels: 64      # of conv4 and conv4_embedding
  rollouts: 20      # the rest are for reinforcement learning; see ml.rl.PolicyGradient
  eval_rollouts: null
  estimator: score
  discount: 0.99
  bootstrap: true
  entropy_penalty: 0.0
  start_weight: 0.0
  entropy_bonus: 0.0
  extra_step_scale: 0.5
  extra_step_decay: 1.0
  max_kl: 0.01
  fisher_damping: 1.0e-5
  fisher_stride: 1

trainer:
  steps: 10000
  meta_batch: ${suggested.meta_batch}
  clip_norm: null
  clip_value: null
  log_every: 50
  validate_every: 500
  checkpoint_every: 500
  val_tasks: 200
  test_tasks: 1000
  monitor: null       # the metric that chooses the best checkpoint; null: accuracy, else loss
  monitor_mode: null  # min | max; null: from the metric's name
  patience: null      # stop after this many validations without improvement
  callbacks: null     # a list of import paths, or of sections with a _target_
  check: warn  # warn | error | skip
  embed: true       # run frozen layers once for each example, and cache their outputs
  store_frozen: true  # false: checkpoints hold only a checksum of each frozen weight
  test_on: null     # further data to test on: for each name, a section like data
  final_fit: false  # after the test, train again on all the classes, for predictors
  compare: false           # end with a comparison against simpler means
  compare_finetune: false  # and train algorithm=finetune for it too
  device: auto
  deterministic: false  # on a GPU, only kernels that give the same result each time
  dtype: float32  # float32 | float64 | bfloat16 (autocast)

hydra:
  # The trainer makes the run's folder itself, once the settings have passed their checks.
  run:
    dir: .
  output_subdir: null
  sweep:
    dir: runs/sweep/${now:%Y-%m-%d_%H-%M-%S}
  help:
    template: |
      Meta-train, then test. Choose from groups, and set any key, as in:

        experiment=omniglot_5w1s trainer.steps=1000
        --multirun seed=0,1,2

      == Groups ==
      $APP_CONFIG_GROUPS
      == Keys ==
      $CONFIG
      --traceback shows where an error came from; --hydra-help lists Hydra's own flags.

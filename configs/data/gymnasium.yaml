_target_: metalearn.rl.GymnasiumTasks
make_env: ???  # the import path of a function from a numpy Generator to an environment
horizon: null  # null: the environment's own TimeLimit
max_envs: ${trainer.meta_batch}  # the most environments that are open at once

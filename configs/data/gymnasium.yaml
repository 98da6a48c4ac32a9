_target_: metalearn.rl.GymnasiumTasks
make_env: ???  # the import path of a function from a numpy Generator to an environment
horizon: null  # null: the environment's own TimeLimit

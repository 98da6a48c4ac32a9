_target_: metalearn.rl.Navigation
horizon: 100

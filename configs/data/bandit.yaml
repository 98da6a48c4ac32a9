_target_: metalearn.rl.Bandit
arms: 5

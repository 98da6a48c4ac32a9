_target_: metalearn.tasks.Oscillators
shots: 5
queries: 20
train_shots: null  # null: as in the test
train_queries: null

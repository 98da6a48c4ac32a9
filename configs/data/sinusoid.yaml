_target_: metalearn.tasks.Sinusoids
shots: 10
queries: 10
train_shots: null  # null: as in the test
train_queries: null

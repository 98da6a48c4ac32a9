_target_: metalearn.tasks.Omniglot
root: null  # null: $METALEARN_DATA/omniglot, else data/omniglot
split: vinyals  # vinyals | lake | random
ways: 5
shots: 1
queries: ${.shots}
train_ways: null  # null: as in the test
train_shots: null
train_queries: null
within_alphabet: false  # validate and test on the characters of one alphabet at a time
train_group_size: 1     # how many of a training task's characters share an alphabet
rotations: true
mirror: false  # these two augment only the training tasks
jitter: 0.0
download: true

_target_: metalearn.tasks.Table
root: ???  # a CSV, TSV, xlsx, Parquet, JSON Lines, npz or npy file
task_column: ???
target_column: ???
features: null  # null: all other columns
order_column: null  # puts the support rows before the query rows
lags: null  # earlier targets as features: 2, or a list such as [1,12]
split_column: null  # says train, val or test; null: tasks are held out at random
sampling: random  # of classes in a support set: random | stratified | balanced
kind: null  # regression | classification; null: by the target's values
shots: null  # null: what the data allows
queries: null
train_shots: null  # null: as in the test
train_queries: null
decimal: null  # "." or ","; null: as the numbers show
encoding: null  # null: UTF-8, UTF-16 or Windows-1252
sheet: null  # null: the one that has the columns
held_out: 0.2  # the share of the tasks for validation, and for the test

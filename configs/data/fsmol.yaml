_target_: metalearn.tasks.FSMol
root: ???  # the authors' folder with train, valid and test, or a Parquet file
shots: 16  # in all
train_shots: null  # null: as in the test
train_queries: 16

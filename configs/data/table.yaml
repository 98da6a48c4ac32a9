_target_: metalearn.tasks.Table
root: ???  # a CSV, TSV, xlsx, Parquet, JSON Lines, npz or npy file
task_column: ???  # the column that names each row's group, such as a customer
target_column: ???  # the column to predict
features: null  # a list of columns; null: all the others
order_column: null  # a time, so that the support rows come before the query rows
lags: null  # earlier targets as features: 2, or a list such as [1,12]
split_column: null  # a column that says train, val or test; null: groups are held out at random
sampling: random  # how a support set takes classes: random, stratified or balanced
kind: null  # regression or classification; null: by the target's values
label_separator: null  # what joins an example's several labels in a cell, such as ';'; null: one class, or lists
shots: null  # support rows; null: up to 10, or up to 5 for each class
queries: null  # query rows; null: the same
train_shots: null  # null: as in the test, like train_queries
train_queries: null
decimal: null  # the decimal mark, . or , if the numbers leave it unclear
encoding: null  # of a text file; null: UTF-8 or UTF-16
sheet: null  # of a workbook; null: the one that has the columns
held_out: 0.2  # the share of the groups for validation, and again for the test

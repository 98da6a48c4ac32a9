_target_: metalearn.tasks.Texts
root: ???  # a CSV, TSV, xlsx, Parquet or JSON Lines file
text_column: text
label_column: label
group_column: null  # of the classes, such as their domain; whole groups are then held out
ways: null  # null: 5, or what the data allows
shots: null
queries: null
train_ways: null  # null: as in the test
train_shots: null
train_queries: null
tokenizer: null  # null: the pretrained model's own
length: 128  # longer texts are truncated to this many tokens
encoding: null  # of a CSV; null: UTF-8, UTF-16 or Windows-1252
sheet: null
held_out: 0.2  # the share of the classes for validation, and for the test

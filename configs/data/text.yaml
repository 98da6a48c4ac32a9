_target_: metalearn.tasks.Texts
root: ???  # a CSV, TSV, xlsx, Parquet or JSON Lines file
text_column: text  # the column of the texts
label_column: label  # the column of their classes
label_separator: null  # what joins an example's several labels in a cell, such as ';'; null: one class, or lists
group_column: null  # a column that sorts the classes into domains, which are then held out whole
ways: null  # classes in a task; null: 5, or what the data allows
shots: null  # support examples of each class; null: 5, or what the data allows
queries: null  # query examples of each class; null: the same
train_ways: null  # null: as in the test, like train_shots and train_queries
train_shots: null
train_queries: null
tokenizer: null  # a Hugging Face model's name or folder; null: the pretrained model's own
length: null  # longer texts are cut to this many tokens; null: the model's own length
encoding: null  # of a text file; null: UTF-8 or UTF-16
sheet: null  # of a workbook; null: the one that has the columns
held_out: 0.2  # the share of the classes for validation, and again for the test

_target_: metalearn.tasks.Sounds
root: ???  # a folder of class folders, or a CSV with the columns path and label
label_separator: null  # what joins an example's several labels in a cell, such as ';'; null: one class, or lists
ways: null  # classes in a task; null: 5, or what the data allows
shots: null  # support examples of each class; null: 5, or what the data allows
queries: null  # query examples of each class; null: the same
train_ways: null  # null: as in the test, like train_shots and train_queries
train_shots: null
train_queries: null
rate: null  # files are resampled to this many samples a second; null: a pretrained model's own, else 16000
split: given  # given follows train, val and test folders if there are any; random pools them
encoding: null  # of a CSV; null: UTF-8 or UTF-16
held_out: 0.2  # the share of the classes for validation, and again for the test

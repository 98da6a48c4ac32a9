_target_: metalearn.tasks.Images
root: ???  # a folder of class folders, or a CSV with the columns path and label
label_separator: null  # what joins an example's several labels in a cell, such as ';'; null: one class, or lists
ways: null  # classes in a task; null: 5, or what the data allows
shots: null  # support examples of each class; null: 5, or what the data allows
queries: null  # query examples of each class; null: the same
train_ways: null  # null: as in the test, like train_shots and train_queries
train_shots: null
train_queries: null
size: null  # a side, or [height,width]; null: a pretrained model's own, else 32
channels: 3  # 3 for colour, or 1 for grey
augment: [crop]  # for training: crop, flip, colour, or a section with the _target_ of a torchvision transform
views: ${suggested.views}  # fixed augmented forms of each training image; null: a new one at every draw
split: given  # given follows train, val and test folders if there are any; random pools them
encoding: null  # of a CSV; null: UTF-8 or UTF-16
held_out: 0.2  # the share of the classes for validation, and again for the test

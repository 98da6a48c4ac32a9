_target_: metalearn.tasks.Images
root: ???  # a folder of class folders, or a CSV with the columns path and label
ways: null  # null: 5, or what the data allows
shots: null
queries: null
train_ways: null  # null: as in the test
train_shots: null
train_queries: null
size: null  # null: a pretrained model's own, else 32
channels: 3
augment: [crop]  # crop | flip | colour | {_target_: a torchvision transform}
views: ${suggested.views}  # fixed forms of each training image; null: a new one at every draw
split: given  # given: train, val and test folders, if there are any | random
encoding: null  # of a CSV; null: UTF-8, UTF-16 or Windows-1252
held_out: 0.2  # the share of the classes for validation, and for the test

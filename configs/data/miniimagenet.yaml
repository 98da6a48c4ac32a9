_target_: metalearn.tasks.Images
root: ${oc.env:METALEARN_DATA,data}/miniimagenet
ways: 5
shots: 1
queries: 15
train_ways: null  # null: as in the test
train_shots: null
train_queries: null
size: 84
keep_copies: true  # as in the published benchmark

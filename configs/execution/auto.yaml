name: auto        # auto, loop, batched or compiled; execution=NAME sets it
chunk_size: null  # the most tasks that run together; null: from a task's size
recompute: false  # save memory by computing each inner step's activations again

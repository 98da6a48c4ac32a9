name: loop
chunk_size: null  # the most tasks that run together; null: from a task's size
recompute: false  # keep no inner step's activations

"""Running a one-task function over many tasks, without changing its answer."""

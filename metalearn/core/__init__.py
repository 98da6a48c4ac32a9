"""What every other layer stands on: tasks, gradients, errors and keyed randomness."""

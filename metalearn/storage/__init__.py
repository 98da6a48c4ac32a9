"""A run's folder and checkpoints, descriptions of objects, and the upgrade of older files."""

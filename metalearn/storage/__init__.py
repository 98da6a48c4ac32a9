"""A run's folder, its checkpoints, and rebuilding objects from their descriptions."""

"""Meta-learning algorithms, each written for one task."""

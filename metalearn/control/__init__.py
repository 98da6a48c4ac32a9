"""Pruning and GradNorm, which also work without meta-learning."""

"""Scoring an algorithm, comparing it with baselines, and checking its meta-gradient."""

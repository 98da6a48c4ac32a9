"""Verifying a meta-gradient."""

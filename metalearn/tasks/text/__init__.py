"""Texts: reading them from tables, tokenizing them, and drawing tasks from them."""

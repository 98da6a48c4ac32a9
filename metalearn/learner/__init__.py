"""The base classes of algorithms, and what they need."""

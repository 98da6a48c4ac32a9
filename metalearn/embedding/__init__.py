"""Running the frozen part of a model once for each example, and caching what it returns."""

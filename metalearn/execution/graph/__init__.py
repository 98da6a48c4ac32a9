"""Recording one task as a graph of operators, and rewriting that graph to run many."""

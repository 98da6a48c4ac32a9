"""C++ kernels that take many tasks at once. They are built when they are first needed."""

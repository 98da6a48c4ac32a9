"""A C++ kernel for convolutions over many tasks. It is built when it is first needed."""

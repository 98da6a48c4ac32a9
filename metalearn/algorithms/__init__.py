"""One file for each method. They import only public names, so you can copy one and change it."""

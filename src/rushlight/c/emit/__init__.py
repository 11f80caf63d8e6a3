"""C text: the renderer, the public functions, the header and the build files."""

"""Finding a GPU and installing an engine build that can use it."""

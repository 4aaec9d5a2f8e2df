"""Starting, joining and stopping the engine process."""

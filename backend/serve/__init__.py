"""An endpoint that lends the engine and its checkpoints to other programs."""

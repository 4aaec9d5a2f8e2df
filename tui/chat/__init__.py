"""The chat screen and the state behind it."""

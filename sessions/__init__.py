"""Chat trees, their store, and the conversation that drives an engine."""

"""The engine's saved states, deduplicated on disk."""

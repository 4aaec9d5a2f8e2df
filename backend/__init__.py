"""Engines, models and checkpoints. Knows nothing of stored chats."""

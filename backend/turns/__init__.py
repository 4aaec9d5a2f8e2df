"""Producing a reply while evaluating as little as possible."""

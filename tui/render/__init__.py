"""Turns messages and counts into rows of styled text. No widgets and no I/O."""

"""Readers for other tools' chat files."""

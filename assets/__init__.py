"""Stylesheets, themes and the model catalogue."""

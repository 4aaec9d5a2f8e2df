"""The SQLite file that holds every chat."""

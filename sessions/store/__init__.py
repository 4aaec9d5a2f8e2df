"""The SQLite file that holds every chat. `chats.Store` is the way in."""

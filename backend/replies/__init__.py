"""One reply, whichever engine writes it: the request, its stream, its counts and their reasons."""

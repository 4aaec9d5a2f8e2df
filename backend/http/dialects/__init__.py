"""One module for each way of asking a server for a reply. Nothing above asks which is in use."""

"""Writers that take chats out of kvchat."""

"""Talking to llama.cpp and to OpenAI-compatible servers."""

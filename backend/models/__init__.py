"""Finding, downloading and describing model files."""

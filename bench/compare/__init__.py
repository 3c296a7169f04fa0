"""The gateway beside nginx and Ollama, on the same model and settings."""

"""Find, install, build and probe llama-server."""

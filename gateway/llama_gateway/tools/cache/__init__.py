"""`llama-gateway cache`: list what was downloaded, converted and installed, and free it."""

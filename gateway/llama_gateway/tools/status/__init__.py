"""`llama-gateway status`: the status page, in a terminal."""

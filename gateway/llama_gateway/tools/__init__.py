"""Commands that are clients of a gateway."""

"""From the bytes of a body to JSON documents and files."""

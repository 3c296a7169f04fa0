"""Plan the command for each engine, and keep its process running."""

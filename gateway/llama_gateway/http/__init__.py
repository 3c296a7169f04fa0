"""The caller's side: listening, the table of endpoints, reading and responding."""

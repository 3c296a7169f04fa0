"""The tables that say what becomes of each field of a request, and the rules in their rows."""

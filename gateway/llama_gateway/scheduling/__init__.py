"""Who goes next. Nothing here does I/O or reads a clock of its own."""

"""The log as a person sees it on a terminal: plain sentences, and one line that shows progress."""

import logging
import os
import sys
from contextlib import suppress

from llama_supervisor.printable import printable

_ERASE = "\x1b[K"  # This clears the rest of the line.
_BAR = 20
_LABELS = {logging.WARNING: ("Warning:", "33"), logging.ERROR: ("Error:", "31")}


def is_terminal() -> bool:
    return bool(sys.stderr) and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


class TerminalHandler(logging.Handler):
    """A record with `progress`, a share of 1, is drawn as a bar, which is erased once it is full.

    One that is marked `routine` is left out.
    """

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(self.format(record))
        if (share := getattr(record, "progress", None)) is not None:
            filled = round(_BAR * share)
            show_status(f"{'━' * filled}{'·' * (_BAR - filled)} {text}" if share < 1 else "")
        elif record.levelno >= logging.WARNING:
            label, colour = _LABELS[min(record.levelno, logging.ERROR) // 10 * 10]
            if not os.environ.get("NO_COLOR"):
                label = f"\x1b[{colour}m{label}\x1b[0m"
            _write(f"{_ERASE}{label} {text}\n")
        elif not getattr(record, "routine", False):
            _write(f"{_ERASE}{text}\n")


def show_status(text: str = "") -> None:
    """Show a passing line, or erase it. The cursor stays at its start, so a kill harms nothing."""
    columns = 0
    with suppress(OSError):
        columns = os.get_terminal_size(2).columns
    _write(f"{_ERASE}{text[: (columns or 80) - 1]}\r")


def _write(text: str) -> None:
    with suppress(OSError):
        sys.stderr.write(text)
        sys.stderr.flush()

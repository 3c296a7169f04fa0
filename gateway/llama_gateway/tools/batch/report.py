"""Count results, and show the progress and the summary."""

import asyncio
import logging
import sys
import time
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta

from llama_gateway.tools.batch.results import Results
from llama_gateway.tools.batch.sender import Sender, message_of
from llama_gateway.tools.batch.source import Line

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10
_MESSAGES = 5


class Tally:
    def __init__(self, results: Results, unit: str) -> None:
        self.answered = 0
        self.failed = 0
        self._results = results
        self._unit = unit
        self._began = time.monotonic()
        self._cut = 0
        self._tokens: Counter[str] = Counter()
        self._errors: dict[str, tuple[int, str]] = {}  # Each has its count and one of its records.

    @property
    def done(self) -> int:
        return self._results.kept + self.answered + self.failed

    def count(self, number: int, line: Line) -> None:
        if line.get("error"):
            self.failed += 1
            message = message_of(line)
            if message in self._errors or len(self._errors) < _MESSAGES:
                name = f"{line['file']!r}, page {line['page']}" if self._unit == "pages" else ""
                times, first = self._errors.get(message, (0, name or f"record {number}"))
                self._errors[message] = times + 1, first
            return
        self.answered += 1
        match line:
            case {"response": {"body": dict(body)}}:
                line = body
        match line:
            case {"finish_reason": "length"} | {"choices": [{"finish_reason": "length"}, *_]}:
                self._cut += 1
        if isinstance(usage := line.get("usage"), dict):
            self._tokens.update({name: v for name, v in usage.items() if isinstance(v, int)})

    def summary(self, retries: int) -> Iterator[str]:
        total, kept, seconds = self._results.total, self._results.kept, self._seconds()
        earlier = f", {kept:,} of them from an earlier run" if kept else ""
        yield f"{kept + self.answered:,} of {total:,} {self._unit} are answered{earlier}."
        if ran := self.answered + self.failed:
            read = self._tokens["prompt_tokens"] + self._tokens["input_tokens"]
            written = self._tokens["completion_tokens"] + self._tokens["output_tokens"]
            yield (
                f"This run took {timedelta(seconds=round(seconds))}, at {60 * ran / seconds:,.1f} "
                f"{self._unit} a minute. Prompt tokens: {read:,}. Generated tokens: {written:,}. "
                f"Retries: {retries:,}."
            )
        if self._cut:
            yield f'Cut short by the token limit: {self._cut:,}. Their finish_reason is "length".'
        if self.failed:
            yield f'Failed: {self.failed:,}. Their lines have an "error". The first errors were:'
            for message, (times, first) in self._errors.items():
                more = f" and {times - 1:,} more" if times > 1 else ""
                yield f"  {first}{more}: {message}"
        if kept + self.answered < total:
            yield "Run the same command again to send what is missing or has failed."

    async def show_progress(self, sender: Sender) -> None:
        """Run until cancelled."""
        if sys.stderr.isatty():
            await self._draw(sender)
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_LINES)
            done = f"{self.done:,} of {self._results.total:,} {self._unit}"
            log.info("%s", f"{done}. {self._trouble(sender)}".strip())

    async def _draw(self, sender: Sender) -> None:
        from rich import progress
        from rich.console import Console
        from rich.table import Column

        trouble = Column(no_wrap=True, overflow="ellipsis", ratio=1)
        with progress.Progress(
            progress.BarColumn(20),
            progress.MofNCompleteColumn(),
            self._unit,
            progress.TimeRemainingColumn(),
            progress.TextColumn("left  {task.description}", markup=False, table_column=trouble),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            expand=True,
            speed_estimate_period=600,  # One page can take a minute.
        ) as bar:
            task = bar.add_task("", total=self._results.total, completed=self._results.kept)
            while True:
                bar.update(task, completed=self.done, description=self._trouble(sender))
                bar.refresh()
                await asyncio.sleep(0.25)

    def _trouble(self, sender: Sender) -> str:
        failed = f"{self.failed:,} failed. " if self.failed else ""
        return failed + (f"Retrying: {sender.waiting_for}" if sender.waiting_for else "")

    def _seconds(self) -> float:
        return time.monotonic() - self._began

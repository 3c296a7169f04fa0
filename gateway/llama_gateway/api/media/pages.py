"""The pages of an image or a PDF, each made only when it is asked for, so that memory is flat."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from llama_gateway.api.body import blobs
from llama_gateway.api.job import Job
from llama_gateway.api.media import images
from llama_gateway.api.media.pdf import Pdf
from llama_gateway.api.media.selection import Selection
from llama_gateway.api.workers import offload_image
from llama_gateway.errors import deadline_exceeded


class Pages:
    """Pages count from 1. A `file` of type str is a file:// address, which the engine reads."""

    def __init__(self, file: Pdf | bytes | str, chosen: Selection, deadline: float | None) -> None:
        self._file = file
        self._chosen = chosen
        self._deadline = deadline
        self._frames = [0]
        self.is_pdf = isinstance(file, Pdf)
        self.count = 1
        self.numbers = [1]  # These are the chosen ones.

    async def open(self) -> None:
        if isinstance(self._file, Pdf):
            async with self._in_time():
                self.count = await self._file.count()
        elif isinstance(self._file, bytes):
            self._frames = await offload_image(images.frames, self._file)
            self.count = len(self._frames)
        self.numbers = self._chosen.numbers(self.count)

    async def picture(self, number: int) -> str:
        """The page as a URI."""
        if isinstance(self._file, str):
            return self._file
        async with self._in_time():
            if isinstance(self._file, Pdf):
                page = await self._file.picture(number, self._chosen.dpi)
            else:
                page = await offload_image(images.page, self._file, self._frames[number - 1])
            return await offload_image(blobs.data_uri, page)

    async def text(self, number: int) -> str:
        assert isinstance(self._file, Pdf)
        async with self._in_time():
            return await self._file.text(number)

    @asynccontextmanager
    async def _in_time(self) -> AsyncIterator[None]:
        left = self._deadline and self._deadline - time.monotonic()
        if left is not None and left <= 0:
            raise deadline_exceeded()
        try:
            async with asyncio.timeout(left):
                yield
        except TimeoutError:
            raise deadline_exceeded() from None


@asynccontextmanager
async def open_pages(job: Job, source: bytes | str, chosen: Selection) -> AsyncIterator[Pages]:
    pdf = None
    if isinstance(source, bytes) and (kind := blobs.sniff(source)) and kind.name == "PDF":
        pdf = Pdf(source)
    try:
        pages = Pages(pdf or source, chosen, job.request.deadline)
        await pages.open()
        yield pages
    finally:
        if pdf:
            await pdf.close()

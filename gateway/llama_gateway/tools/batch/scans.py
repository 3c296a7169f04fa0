"""Read a folder of images and PDFs as one OCR request for each page.

A long document in one call would outlast SageMaker's 60 seconds, and could not be resumed.
"""

import hashlib
import io
import mimetypes
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import orjson

from llama_gateway import limits
from llama_gateway.api.body import blobs, multipart
from llama_gateway.tools.batch.source import Line, Record, digest_of
from llama_supervisor.errors import StartupError

_WHOLE_PDF_BYTES = 2 * limits.MIB  # From a larger PDF, each request carries only its own page.


class Scans:
    unit = "pages"

    def __init__(self, path: Path, fields: dict[str, Any]) -> None:
        self.skipped = 0  # This counts the files that are neither images nor PDFs.
        self._path = path
        self._root = path if path.is_dir() else path.parent
        self._fields = [
            multipart.Part(name, value.encode() if isinstance(value, str) else orjson.dumps(value))
            for name, value in sorted(fields.items())
        ]

    def records(self) -> Iterator[Record]:
        try:
            for path in _files(self._path, ()) if self._path.is_dir() else [self._path]:
                yield from self._pages(path)
        except OSError as error:
            message = f"Cannot read {error.filename}: {error.strerror}. Nothing was sent."
            raise StartupError(message) from None

    def _pages(self, path: Path) -> Iterator[Record]:
        with path.open("rb") as file:
            kind = blobs.sniff(file.peek(512))
            # A file that is only named like a picture is sent too, to be reported as damaged.
            named = mimetypes.guess_type(path.name)[0] or ""
            if not (blobs.is_picture(kind) or named.startswith(("image/", "application/pdf"))):
                self.skipped += 1
                return
            content = hashlib.file_digest(file, "sha256").digest()
        name = os.fsencode(path.relative_to(self._root))
        for page in range(1, _count_pages(path, kind) + 1):
            data = b"%d %s" % (page, name)
            yield Record(digest_of(content + repr((data, self._fields)).encode()), data)

    def request(self, data: bytes) -> tuple[bytes, str]:
        page, _, name = data.partition(b" ")
        path = self._root / os.fsdecode(name)
        if path.stat().st_size > _WHOLE_PDF_BYTES and (alone := _cut_out(path, int(page))):
            content, page = alone, b"1"
        else:
            content = path.read_bytes()
        parts = [multipart.file_part("image", content), multipart.Part("pages", page)]
        return multipart.build([*parts, *self._fields])

    def label(self, data: bytes) -> Line:
        page, _, name = data.partition(b" ")
        return {"file": name.decode(errors="backslashreplace"), "page": int(page)}

    def result(self, answer: Line) -> Line:
        match answer:
            case {"results": [{"pages": [dict(found)]}]} | {"results": [dict(found)]}:
                if "error" in found:
                    return {"error": {"message": found["error"]}}
                return {name: v for name, v in found.items() if name not in ("index", "page")}
        return {"error": {"message": "The answer holds no OCR result. Is the server a gateway?"}}


def is_scan(file: io.BufferedReader) -> bool:
    return blobs.is_picture(blobs.sniff(file.peek(512)))


def _files(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Yield files in the order of their names, through links, and without hidden ones."""
    if folder.resolve() in above:
        return
    for name in sorted(each.name for each in folder.iterdir()):
        path = folder / name
        if name.startswith(".") or name == "__MACOSX":
            continue
        if path.is_dir():
            yield from _files(path, (*above, folder.resolve()))
        elif path.is_file() or not path.exists():  # Opening a broken link reports it.
            yield path


def _count_pages(path: Path, kind: blobs.Kind | None) -> int:
    """A file that cannot be opened counts as one page, so that the gateway says what is wrong."""
    with suppress(Exception):  # Pillow's and PDFium's errors share no base class.
        if kind and kind.name == "PDF":
            import pypdfium2

            with closing(pypdfium2.PdfDocument(path)) as document:
                return len(document) or 1
        if kind and kind.name == "TIFF":
            from llama_gateway.api.media import images

            return len(images.frames(path.read_bytes()))
    return 1


def _cut_out(path: Path, page: int) -> bytes | None:
    """One page as a PDF of its own, unless it would lose a form's values, or this is no PDF."""
    import pypdfium2

    with (
        suppress(pypdfium2.PdfiumError),
        closing(pypdfium2.PdfDocument(path)) as whole,
        closing(pypdfium2.PdfDocument.new()) as alone,
    ):
        if len(whole) > 1 and not whole.get_formtype():
            alone.import_pages(whole, [page - 1])
            alone.save(output := io.BytesIO())
            return output.getvalue()
    return None

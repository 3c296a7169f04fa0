"""The output file, which is also all that a run remembers.

Each result is appended as it arrives, with the digest of its record. A later run pairs results
with records by that digest, so records may be added, removed or moved in between. When a run ends,
the file is replaced in one step by a copy in the input's order.

The pairs are kept in a temporary SQLite file, so that memory does not grow with the input.
"""

import codecs
import fcntl
import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import BinaryIO

import orjson

from llama_gateway.tools.batch.source import Line, Record
from llama_supervisor.errors import StartupError

_START = b'{"record":'
_TABLES = """
PRAGMA journal_mode = OFF;
-- The successes in the file that no record has claimed. `position` is where a line begins.
CREATE TABLE unclaimed (digest TEXT, position INTEGER, PRIMARY KEY (digest, position));
-- The records that have a line in the file, and those that wait for one.
CREATE TABLE answered (number INTEGER PRIMARY KEY, position INTEGER);
CREATE TABLE waiting (number INTEGER PRIMARY KEY, digest TEXT, data BLOB);
"""


class Results:
    def __init__(self, path: Path, index: sqlite3.Connection, cleanup: ExitStack) -> None:
        self.total = 0  # The records of the input.
        self.kept = 0  # Those that an earlier run answered.
        self.stale = 0  # Earlier results whose records are no longer in the input.
        self.stale_path = path.with_name(f"{path.name}.stale")
        self._path = path
        self._index = index
        self._cleanup = cleanup
        self._file = self._open_locked(path)

    def match(self, records: Iterable[Record]) -> None:
        """Leave in the file only the successes that belong to `records`. The others now wait."""
        run = self._index.execute
        self._index.executemany("INSERT INTO unclaimed VALUES (?, ?)", self._successes())
        for number, (digest, data) in enumerate(records, 1):
            self.total = number
            (found,) = run("SELECT min(position) FROM unclaimed WHERE digest = ?", [digest])
            if (position := found[0]) is None:
                run("INSERT INTO waiting VALUES (?, ?, ?)", [number, digest, data])
            else:
                run("DELETE FROM unclaimed WHERE digest = ? AND position = ?", [digest, position])
                run("INSERT INTO answered VALUES (?, ?)", [number, position])
                self.kept += 1
        ((self.stale,),) = run("SELECT count(*) FROM unclaimed")
        if self.stale and not self.kept:
            raise StartupError(
                f"{self._path} holds the results of another input, or of other options. "
                "Choose another --output, or delete that file to start again."
            )
        if self.stale:
            with self.stale_path.open("ab") as file:
                for (position,) in run("SELECT position FROM unclaimed ORDER BY position"):
                    file.write(_encode(self._line_at(position)))
                _save(file)
        self.put_in_order()

    def waiting(self) -> Iterator[tuple[int, Record]]:
        for number, digest, data in self._index.execute("SELECT * FROM waiting ORDER BY number"):
            yield number, Record(digest, data)

    def add(self, number: int, digest: str, fields: Line) -> None:
        head = {"record": number, "digest": digest}
        position = self._file.seek(0, os.SEEK_END)
        self._file.write(_encode(head | fields | head))
        self._file.flush()
        self._index.execute("INSERT INTO answered VALUES (?, ?)", [number, position])

    def put_in_order(self) -> None:
        partial = self._path.with_name(f".{self._path.name}.partial")
        partial.unlink(missing_ok=True)  # A run that was killed may have left it.
        copy = self._open_locked(partial)
        try:
            shutil.copymode(self._path, partial)
            run, size = self._index.execute, 0
            for number, position in run("SELECT * FROM answered ORDER BY number"):
                run("UPDATE answered SET position = ? WHERE number = ?", [size, number])
                size += copy.write(_encode(self._line_at(position) | {"record": number}))
            _save(copy)
            partial.replace(self._path)
        finally:
            partial.unlink(missing_ok=True)
        self._file.close()
        self._file = copy

    def _successes(self) -> Iterator[tuple[str, int]]:
        position = self._file.seek(0)
        for number, text in enumerate(self._file, 1):
            line = _decode(text)
            if isinstance(line.get("digest"), str) and "record" in line:
                if not line.get("error"):
                    yield line["digest"], position
            elif line or not _is_torn(text):
                raise StartupError(
                    f"Line {number} of {self._path} is not a result of this command, so the file "
                    "is left as it is. Choose another --output."
                )
            position += len(text)

    def _line_at(self, position: int) -> Line:
        self._file.seek(position)
        return _decode(self._file.readline())

    def _open_locked(self, path: Path) -> BinaryIO:
        file = self._cleanup.enter_context(path.open("a+b"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            pass
        else:  # Another run may have replaced the file since we opened it.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        raise StartupError(f"Another run is writing {self._path}. Wait for it, or stop it.")


@contextmanager
def open_results(path: Path) -> Iterator[Results]:
    if str(path) == "-" or (path.exists() and not path.is_file()):
        raise StartupError(f"--output {path} is not a file. Name one, such as results.jsonl.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A database without a name is a file that the system removes however we end.
        with closing(sqlite3.connect("")) as index, ExitStack() as cleanup:
            index.executescript(_TABLES)
            yield Results(path.resolve() if path.is_symlink() else path, index, cleanup)
    except OSError as error:
        raise StartupError(f"Cannot write {path}: {error.strerror}.") from None
    except sqlite3.OperationalError as error:
        raise StartupError(f"The temporary index failed: {error}. Set TMPDIR.") from None


def _encode(line: Line) -> bytes:
    return orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)


def _decode(text: bytes) -> Line:
    """The result is empty unless the text is a whole object."""
    try:
        line = orjson.loads(text.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError:
        return {}
    return line if isinstance(line, dict) else {}


def _is_torn(text: bytes) -> bool:
    """A kill leaves the start of a line, and a power failure may leave zeros in place of some."""
    start = text.removeprefix(codecs.BOM_UTF8).partition(b"\0")[0].strip()
    return _START.startswith(start[: len(_START)])


def _save(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())

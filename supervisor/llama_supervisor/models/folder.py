"""Survey a folder as people really pack it, telling its files apart by their first bytes."""

import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TypeVar

from llama_supervisor.models.diagnose import (
    USE_LLAMA_CPP,
    first_bytes,
    identify_bytes,
    listed,
    not_gguf,
    unreadable,
)
from llama_supervisor.models.files import first_shard, glance
from llama_supervisor.models.header import MAGIC
from llama_supervisor.models.listing import is_checkpoint
from llama_supervisor.models.types import Kind

log = logging.getLogger(__name__)

T = TypeVar("T", Path, str)

_DEPTH = 6
_MOST_FILES = 10_000  # a folder given by mistake, such as /, must still fail quickly
_CLUTTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found")
_ARCHIVES = (".7z", ".bz2", ".gz", ".rar", ".tar", ".tgz", ".xz", ".zip", ".zst")
_WEIGHTS = (".bin", ".ggml", ".onnx", ".pt", ".pth", ".safetensors")


@dataclass
class Survey:
    """What a folder holds. Only each file's first bytes were read."""

    folder: Path
    ggufs: dict[Path, Kind] = field(default_factory=dict)  # first shards, best candidate first
    faults: list[str] = field(default_factory=list)  # about files that were meant to be GGUF
    others: list[Path] = field(default_factory=list)

    def of(self, kind: Kind) -> list[Path]:
        return [path for path, its in self.ggufs.items() if its is kind]

    def checkpoint(self) -> Path | None:
        names: dict[Path, set[str]] = {}
        for path in self.others:
            names.setdefault(path.parent, set()).add(path.name)
        return next((folder for folder in names if is_checkpoint(names[folder])), None)

    def why_empty(self) -> str:
        """The likeliest reason that the folder has no model to offer."""
        if self.faults:
            return self.faults[0]
        for path in self.others:
            if path.suffix in _WEIGHTS:
                return f"{path} is neither GGUF nor part of a whole checkpoint. {USE_LLAMA_CPP}"
        found = [f"{self._short(path)} ({kind})" for path, kind in self.ggufs.items()]
        found += map(self._short, self.others)
        if found:
            return f"{self.folder} holds only {listed(found)}."
        return f"{self.folder} {'is empty' if os.path.lexists(self.folder) else 'does not exist'}."

    def _short(self, path: Path) -> str:
        return str(path.relative_to(self.folder))


def survey(folder: Path, depth: int = _DEPTH) -> Survey:
    result = Survey(folder)
    paths = islice(_walk(folder, depth, result.faults), _MOST_FILES)
    seen: set[Path] = set()
    # A name that ends in .gguf goes first, since a file like model.gguf.part has the header too.
    for path in sorted(paths, key=lambda path: (not _named_gguf(path), str(path))):
        try:
            start = first_bytes(path)
        except OSError as error:
            if _named_gguf(path) or path.suffix in ("", *_WEIGHTS):
                result.faults.append(unreadable(path, error))
            continue
        if not start.startswith(MAGIC):
            _note_other(result, path, start)
        elif kind := glance(path.name, start):
            identity = {path.resolve(), path.with_name(first_shard(path.name))}
            if not identity & seen:
                result.ggufs[path] = kind
            seen |= identity
    return result


def first_of(paths: Sequence[T], setting: str) -> T:
    if len(paths) > 1:
        others = listed([str(path) for path in paths[1:]])
        log.warning(
            "Taking %s, the first by sorted path, and not %s. To choose, name the file in %s.",
            paths[0],
            others,
            setting,
        )
    return paths[0]


def _note_other(result: Survey, path: Path, start: bytes) -> None:
    if _named_gguf(path):
        result.faults.append(not_gguf(str(path), start))
    elif path.name.lower().endswith(_ARCHIVES) and (fault := identify_bytes(str(path), start)):
        result.faults.append(fault)
    else:
        result.others.append(path)


def _named_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def _walk(root: Path, depth: int, faults: list[str]) -> Iterator[Path]:
    """Breadth first and through links, entering no folder twice."""
    waiting, entered = deque([(root, depth)]), set()
    while waiting:
        folder, levels = waiting.popleft()
        if (real := os.path.realpath(folder)) in entered:
            continue
        entered.add(real)
        try:
            entries = _entries(folder)
        except OSError as error:
            if os.path.lexists(folder):
                faults.append(unreadable(folder, error))
            continue
        for path in entries:
            if not os.path.isdir(path):  # noqa: PTH112 (Path's raises in a closed folder)
                yield path
            elif levels > 1:
                waiting.append((path, levels - 1))


def _entries(folder: Path) -> list[Path]:
    # In a Hugging Face cache, the other snapshots are older copies of the same model.
    main = folder / "refs" / "main"
    if os.path.isfile(main):  # noqa: PTH113
        snapshot = folder / "snapshots" / main.read_text(errors="replace").strip()
        if snapshot.is_dir():
            return [snapshot]
    paths = sorted(folder.iterdir())
    return [path for path in paths if path.name[0] != "." and path.name not in _CLUTTER]

"""The cache of downloads and builds. Entries are renamed into place, so none is half written."""

import logging
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from llama_supervisor.errors import StartupError

log = logging.getLogger(__name__)

_REMEDY = "Set XDG_CACHE_HOME to a writable folder."


def cache_dir() -> Path:
    """Return the XDG cache folder, or a private temporary one if home is missing or read-only."""
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if not base.is_absolute():  # the XDG specification says to ignore a relative path
        base = Path(os.path.expanduser("~/.cache"))  # noqa: PTH111 (Path raises without a home)
    if base.is_absolute() and writable(base / "llama-gateway"):
        return base / "llama-gateway"
    return _private_temporary_dir()


def writable(folder: Path) -> bool:
    """Create the folder if need be, and tell whether files can be made in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK | os.X_OK)


def ensure(target: Path, make: Callable[[Path], None]) -> Path:
    """Return `target`, first having `make` create it, as a file or folder, if it is missing.

    `make` is given a path that does not exist yet, which is renamed once it returns.
    """
    if target.exists():
        return target
    with locked(target), scratch(target.with_name(f".{target.name}.partial")) as folder:
        if not target.exists():
            make(folder / target.name)
            (folder / target.name).replace(target)
    return target


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """Lend an empty folder, first removing what a start that was killed left in it."""
    if folder.is_file():  # earlier releases left a file under this name
        folder.unlink()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def locked(target: Path) -> Iterator[None]:
    """Keep other processes from making `target`. The system unlocks when the holder dies."""
    from filelock import FileLock, Timeout

    if not writable(target.parent):
        raise StartupError(f"Cannot write to {target.parent}. {_REMEDY}")
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another process, which is preparing %s", target)
        held = lock.acquire()
    with held:
        yield


def write_atomically(path: Path, text: str) -> None:
    """Replace a small file in one step, so that no reader sees half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.urandom(8).hex()}")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def _private_temporary_dir() -> Path:
    try:
        folder = Path(tempfile.gettempdir(), f"llama-gateway-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise StartupError(f"There is nowhere to keep downloads: {error}. {_REMEDY}") from None
    # Programs are run from the cache, and anyone can take a name in the temporary folder.
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
        raise StartupError(f"{folder} is not this user's own folder. {_REMEDY}")
    folder.chmod(0o700)
    return folder

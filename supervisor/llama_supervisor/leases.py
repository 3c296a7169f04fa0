"""Record what a process needs from the cache, so that `cache prune` leaves it alone.

A lease is a file that lists paths. It counts while its process holds a lock on it, and the system
drops that lock however the process ends.
"""

import atexit
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llama_supervisor.cache import cache_dir
from llama_supervisor.errors import StartupError

FOLDER = "leases"

_own: dict[Path, Path] = {}  # This process's lease in each cache folder.


def hold(*paths: Path) -> Path | None:
    """Keep `paths` until this process ends, and return its lease. Call it before looking for them.

    A cache that cannot be written or locked cannot be pruned either, so that is no error.
    """
    with suppress(OSError, StartupError), frozen() as folder:
        if folder not in _own or not _own[folder].exists():
            _own[folder] = _create(folder)
        with _own[folder].open("r+b") as file:
            listed = set(file.read().split(b"\0"))
            file.writelines(each + b"\0" for each in set(map(os.fsencode, paths)) - listed)
        return _own[folder]
    return None


def share(lease: Path | None) -> None:
    """In a child, add to the parent's lease, which outlasts the child."""
    if lease:
        _own[lease.parent] = lease


@contextmanager
def frozen() -> Iterator[Path]:
    """Keep every lease as it is. A gateway that starts meanwhile waits."""
    folder = cache_dir() / FOLDER
    folder.mkdir(exist_ok=True)
    with (folder / ".lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder


def held(folder: Path) -> set[Path]:
    """The paths of all living leases. `folder` comes from `frozen`."""
    listed: set[bytes] = set()
    for lease in _living(folder):
        with suppress(FileNotFoundError):  # Its process has just ended.
            listed.update(lease.read_bytes().split(b"\0"))
    return {Path(os.fsdecode(each)) for each in listed if each}


def _living(folder: Path) -> Iterator[Path]:
    """Yield the leases that are locked, and remove those that killed processes left."""
    for lease in list(folder.glob("*.lease")):
        try:
            with lease.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            lease.unlink()
        except FileNotFoundError:
            continue
        except (BlockingIOError, PermissionError):
            yield lease


def _create(folder: Path) -> Path:
    list(_living(folder))
    lease = folder / f"{os.getpid()}-{os.urandom(4).hex()}.lease"
    fcntl.flock(os.open(lease, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)  # It stays open.
    atexit.register(_remove, lease)
    return lease


def _remove(lease: Path) -> None:
    with suppress(OSError):
        lease.unlink()

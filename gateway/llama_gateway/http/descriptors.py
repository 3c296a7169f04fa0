"""Divide the process's file descriptors, so that callers can never take all of them."""

import logging
import resource
from contextlib import suppress
from dataclasses import dataclass

log = logging.getLogger(__name__)

_WANTED = 65536


@dataclass(frozen=True)
class ConnectionLimits:
    connections: int  # The other descriptors are for backends, restarts, files and media.
    requests: int  # The other connections are idle or are being refused, so /ping finds room.


def connection_limits(queue_size: int) -> ConnectionLimits:
    """Raise the soft limit, since a full queue needs more than the usual 1,024, and divide it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        soft = _WANTED
    wanted = _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
    if soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    connections = soft * 3 // 4
    limits = ConnectionLimits(connections, connections * 7 // 8)
    if limits.requests <= queue_size:
        log.warning(
            "Only %d files may be open, which is enough for %d requests at once and not for a "
            "queue of %d. Raise the hard limit with `ulimit -n` or `docker run --ulimit nofile=`.",
            *(soft, limits.requests, queue_size),
        )
    return limits

"""The gateway's listening sockets, and the private folder for its backends' sockets."""

import errno
import socket
import tempfile

from llama_supervisor.errors import StartupError

BACKLOG = 4096
_LONGEST_FOLDER = 60  # A Unix socket's whole path may have only about 104 bytes.


def listen(host: str | None, port: int, stall_seconds: float) -> list[socket.socket]:
    """Without a host, listen on all interfaces, for both IPv4 and IPv6."""
    sockets: list[socket.socket] = []
    try:
        name = host.strip("[]") if host else None
        found = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        for family, address in sorted({(each[0], each[4]) for each in found}):
            try:
                both = name == "::" and socket.has_dualstack_ipv6()
                sockets.append(
                    socket.create_server(
                        address, family=family, backlog=BACKLOG, dualstack_ipv6=both
                    )
                )
            except OSError as error:
                no_ipv6 = error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
                if not (sockets and no_ipv6):
                    raise
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StartupError(
            f"Cannot listen on {host or 'all interfaces'}, port {port}: {reason}. "
            "Choose another address with --host and --port."
        ) from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # This ends a connection whose peer stops reading after our last write, or vanishes.
        milliseconds = min(2**31 - 1, int((stall_seconds + 5) * 1000))
        for each in sockets:
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return sockets


def socket_folder() -> tempfile.TemporaryDirectory[str]:
    try:
        parent = None if len(tempfile.gettempdir().encode()) < _LONGEST_FOLDER - 22 else "/tmp"
        return tempfile.TemporaryDirectory(prefix="llama-gateway", dir=parent)
    except OSError:
        raise StartupError(
            "There is no writable temporary folder for the engine's socket. Mount one at /tmp "
            "(an emptyDir in Kubernetes), or name one with a short path in TMPDIR."
        ) from None

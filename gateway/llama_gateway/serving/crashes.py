"""Crash policy: when to restart a backend, which request to blame, and what to send again.

A crash spends one of the model's restarts, unless a single request is to blame. Otherwise one
caller could end the gateway for everybody. A request that keeps crashing the engine first runs
alone, and is then quarantined.
"""

from collections.abc import Collection
from enum import StrEnum
from signal import SIGKILL, SIGTERM

from llama_gateway.errors import GatewayError
from llama_gateway.routes import Route
from llama_gateway.scheduling.types import Isolation
from llama_supervisor.errors import StartupError

_WINDOW_SECONDS = 600  # A crash is forgotten after this long.
_QUARANTINE_AFTER = 3  # These are its first try, its replay, and one retry by the caller.
_FIRST_DELAY = 0.1
_LONGEST_DELAY = 10.0
_STABLE_SECONDS = 10  # A backend that was ready for this long was not in a crash loop.
_KILLED = (0, -SIGKILL, -SIGTERM)


class Failure(StrEnum):
    """Why an attempt failed. The values are metric labels."""

    UNSENT = "unsent"
    CRASH = "crash"
    BROKEN = "broken"  # The connection broke, but the backend lives.
    OVERFLOW = "overflow"  # A shared KV cache ran out.
    INEXACT = "inexact"  # The whole answer could not be rebuilt from its stream.


_RETRIES = {Failure.UNSENT: 3, Failure.OVERFLOW: 3}  # Any other failure is retried once.


def may_retry(route: Route, failure: Failure, times: int) -> bool:
    is_safe = route.replayable or failure is Failure.UNSENT
    return is_safe and times <= _RETRIES.get(failure, 1)


def retry_pause(failure: Failure, times: int) -> float:
    """A backend that refused the connection may have a full backlog, or may just have died."""
    return 0.1 * times**2 if failure is Failure.UNSENT else 0


class CrashHistory:
    """One model's recent crashes, and the request bodies that were running in each."""

    def __init__(self, max_restarts: int) -> None:
        self.restarts = 0  # This also numbers the crashes.
        self.needs_self_test = False  # A request was blamed, but maybe any request would crash it.
        self._max_restarts = max_restarts
        self._counted: dict[int, float] = {}  # When each crash that spent a restart happened.
        self._crashes: dict[int, set[int]] = {}  # The crashes that each body's hash ran in.
        self._latest: dict[int, float] = {}
        self._delay = 0.0

    def record(self, bodies: Collection[bytes], code: int, uptime: float, now: float) -> float:
        """Note a crash, and return the seconds until the restart. Raises to give up."""
        self._counted[self.restarts] = now
        blamed = self._blame(bodies, code, now)
        self.needs_self_test |= bool(blamed)
        self._counted = {
            crash: at
            for crash, at in self._counted.items()
            if crash not in blamed and now - at < _WINDOW_SECONDS
        }
        if len(self._counted) > self._max_restarts:
            raise StartupError(
                f"Giving up after {self._max_restarts} restarts in "
                f"{_WINDOW_SECONDS // 60} minutes (LLAMA_GATEWAY_MAX_RESTARTS)."
            )
        if blamed or uptime >= _STABLE_SECONDS:
            self._delay = 0
        self._delay = min(_LONGEST_DELAY, max(_FIRST_DELAY, 2 * self._delay))
        self.restarts += 1
        return self._delay

    def recovered(self) -> None:
        self.needs_self_test = False

    def isolation(self, body: bytes, now: float, *, is_replay: bool) -> Isolation:
        """How long this body must run alone. Raises if it is quarantined."""
        if not self._crashes or now - self._latest.get(hash(body), now) > _WINDOW_SECONDS:
            return Isolation.NONE
        count = len(self._crashes.get(hash(body), ()))
        if count >= _QUARANTINE_AFTER:
            raise GatewayError(
                400,
                "request_crashes_engine",
                f"This exact request has crashed the engine {count} times, so it is refused for "
                f"{_WINDOW_SECONDS // 60} minutes. Change it: try a shorter prompt, a smaller "
                "image or a simpler schema.",
            )
        if count > 1:
            return Isolation.FULL
        # One crash is weak evidence against a caller's own retry, and isolation delays others.
        return Isolation.BRIEF if count and is_replay else Isolation.NONE

    def clear(self, body: bytes) -> None:
        """The body was answered, so it did not cause the crashes that it ran in."""
        if self._crashes:
            self._forget(hash(body))

    def _blame(self, bodies: Collection[bytes], code: int, now: float) -> set[int]:
        """Return the crashes for which one request is to blame."""
        for key in [key for key, at in self._latest.items() if now - at > _WINDOW_SECONDS]:
            self._forget(key)
        crashes: set[int] = set()
        for key in map(hash, bodies):
            crashes = self._crashes.setdefault(key, set())
            crashes.add(self.restarts)
            self._latest[key] = now
        # A signal may come from the OOM killer, so then blame a request only after two crashes.
        needed = 2 if code in _KILLED else 1
        return crashes if len(bodies) == 1 and len(crashes) >= needed else set()

    def _forget(self, key: int) -> None:
        self._crashes.pop(key, None)
        self._latest.pop(key, None)

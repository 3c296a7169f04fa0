"""One budget for the memory promised to backends and to request bodies."""

from llama_gateway.errors import GatewayError
from llama_gateway.limits import BODY_BYTES, MIB

_GATEWAY_BYTES = 192 * MIB
_SMALL_BODY = 256 * 1024
_KEPT_FOR_SMALL = 64 * MIB  # Beyond the limit, so that large uploads cannot lock everybody out.
_LARGEST_REQUEST = 10 * BODY_BYTES
_COPIES = 3  # A large body exists in the gateway, and at least twice more in the engine.


class Budget:
    def __init__(self, total: int | None, *, prompts_in_memory: bool = False) -> None:
        """`total` is the memory that the gateway and its backends may use, if that is known."""
        self.body_limit = min(4096 * MIB, max(256 * MIB, (total or 0) // 8))
        self.bodies = 0
        # Saved prompts may take this much. It is set aside only if their folder is memory.
        self.prompt_room = min(2048 * MIB, (total or 4096 * MIB) // 16)
        self.prompts_in_memory = prompts_in_memory
        self._total = total
        self._small_bodies = 0
        self._promised: dict[object, int] = {}

    @property
    def available(self) -> int | None:
        """The bytes that can still be promised to backends."""
        if self._total is None:
            return None
        prompts = self.prompt_room if self.prompts_in_memory else 0
        return self._total - _GATEWAY_BYTES - prompts - sum(self._promised.values())

    def promise(self, owner: object, size: int) -> None:
        self._promised[owner] = size

    def release(self, owner: object) -> None:
        self._promised.pop(owner, None)

    def check_body(self, held: int, size: int) -> None:
        """Raise unless a request that holds `held` bytes may take `size` more.

        One large request may exceed the limit while no other large one is in memory.
        """
        own, others, limit = held + size, self.bodies - held, self.body_limit
        if own > max(limit, _LARGEST_REQUEST):
            message = "Unpacked and decoded, this request takes too much memory. Split it."
            raise GatewayError(413, "request_too_large", message)
        beside = self._small_bodies + size if own <= _SMALL_BODY else others
        if beside > _KEPT_FOR_SMALL and others + own > limit:
            raise GatewayError(
                429,
                "buffers_full",
                f"Other requests fill the {limit // MIB} MiB that the gateway has for bodies. "
                "Retry later, or send fewer large requests at once.",
                retry_after=1,
            )

    def count_body(self, held: int, size: int) -> None:
        self.bodies += size
        self._small_bodies += _if_small(held + size) - _if_small(held)


class Lease:
    """The memory that one request holds. An item of a batch draws on its parent's lease."""

    __slots__ = ("_source", "held")

    def __init__(self, source: "Budget | Lease") -> None:
        self._source = source
        self.held = 0

    def check(self, size: int) -> None:
        if isinstance(self._source, Lease):
            self._source.check(size)
        else:
            self._source.check_body(self.held, size)

    def reserve(self, size: int) -> None:
        if size > 0:
            self.check(size)
            self.count(size)

    def count(self, size: int) -> None:
        """Count bytes that are already in memory, or with a negative size, are gone."""
        if isinstance(self._source, Lease):
            self._source.count(size)
        else:
            self._source.count_body(self.held, size)
        self.held += size

    def release(self) -> None:
        self.count(-self.held)


def body_cost(size: int) -> int:
    """What a body takes of the budget. Copies of its first MiB are too brief to count."""
    return size + (_COPIES - 1) * max(0, size - MIB)


def _if_small(held: int) -> int:
    return held if held <= _SMALL_BODY else 0

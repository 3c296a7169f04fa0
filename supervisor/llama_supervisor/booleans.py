"""The words that mean true and false, in every setting of the gateway and the engine."""

_TRUE = ("true", "1", "on", "yes", "enabled")
_FALSE = ("false", "0", "off", "no", "disabled")


def parse_boolean(text: str) -> bool | None:
    """Return None if `text` is not a boolean word. Case and surrounding spaces are ignored."""
    word = text.strip().lower()
    return word in _TRUE if word in _TRUE + _FALSE else None

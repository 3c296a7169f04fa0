"""Find stop sequences in text as it arrives. Chat's own `stop` never says which one was met."""


class Stops:
    def __init__(self, sequences: list[str]) -> None:
        self.sequences = sequences
        self.met: str | None = None
        self._held = ""

    def feed(self, piece: str) -> str:
        """The text that may be sent. What could be the start of a sequence is held back."""
        if not self.sequences:
            return piece
        text = self._held + piece
        if found := [(text.find(s) + len(s), -len(s), s) for s in self.sequences if s in text]:
            end, _, self.met = min(found)
            self._held = ""
            return text[: end - len(self.met)]
        starts = (at for at in range(len(text)) if self._may_begin(text[at:]))
        safe = next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _may_begin(self, text: str) -> bool:
        return any(sequence.startswith(text) for sequence in self.sequences)

"""JSON Schemas. The engine skips what its grammars cannot say, so the gateway closes the gap.

`rewrite` turns a schema into one that the engine reads fully. If a constraint is still left over,
`answers` holds the finished answer against the caller's schema with `validate`.
"""

"""A request's choice of a LoRA adapter, by its `model` or by SageMaker's header."""

from collections.abc import Mapping

import orjson

from llama_gateway.api.answers.observers import Observer, Output
from llama_gateway.config.specs import AdapterSpec
from llama_gateway.models.catalog import Catalog
from llama_gateway.models.model import Model
from llama_gateway.wire.adapters import DEFAULT, AdapterSelection, not_found
from llama_gateway.wire.dialect import Document
from llama_gateway.wire.sse import EventBatch

HEADER = "X-Amzn-SageMaker-Adapter-Identifier"


def requested(catalog: Catalog, headers: Mapping[str, str], name: object) -> AdapterSpec | None:
    """The header beats the body. Unlike a body's `model`, it cannot mean anything else."""
    if not (named := headers.get(HEADER, "").strip()):
        return catalog.find_adapter(name)
    if (adapter := catalog.find_adapter(named)) is None:
        raise not_found(named)
    return adapter


def selection(
    model: Model, adapter: AdapterSpec | None, document: Document | None
) -> AdapterSelection:
    if not (adapter or model.features.adapters):
        return DEFAULT
    listed = (document or {}).get("lora") or ()
    scales = () if listed else tuple(model.scales.by_file.items())
    name, scale = (adapter.name, adapter.scale) if adapter else ("", 0)
    return AdapterSelection(name, scale, listed, scales)


def renaming(base: str, name: str) -> Observer:
    """Put the adapter's name into the answer's `model`. Inside a string, quotes are escaped."""
    old, new = (b'"model":' + orjson.dumps(each) for each in (base, name))

    def rename(text: bytes) -> bytes:
        return text.replace(old, new)

    async def observe(output: Output) -> Output:
        if isinstance(output, EventBatch):
            return EventBatch(rename(output))
        output.body = rename(output.body)
        return output

    return Observer(observe, rename)

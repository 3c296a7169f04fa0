"""Traces through OpenTelemetry's SDK, which reads the OTEL_* variables and sends from a thread."""

import math
import threading
import time
from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from llama_gateway import __version__
from llama_gateway.routes import Api, Route
from llama_gateway.telemetry.request_log import NO_BACKEND, Phase, RequestRecord

_FLUSH_SECONDS = 2  # A whole stop must stay within the 30 s that SageMaker allows.
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_OPERATIONS = {
    Api.CHAT: "chat",
    Api.RESPONSES: "chat",
    Api.MESSAGES: "chat",
    Api.COMPLETION: "text_completion",
    Api.NATIVE: "text_completion",
    Api.EMBEDDING: "embeddings",
    Api.RERANK: "rerank",
}
# Only numbers are taken from a body, so that no prompt can reach a trace.
_PARAMETERS: dict[str, tuple[str, type[int] | type[float]]] = {
    "max_tokens": ("max_tokens", int),
    "max_completion_tokens": ("max_tokens", int),
    "n_predict": ("max_tokens", int),
    "n": ("choice.count", int),
    "seed": ("seed", int),
    "temperature": ("temperature", float),
    "top_k": ("top_k", float),
    "top_p": ("top_p", float),
    "frequency_penalty": ("frequency_penalty", float),
    "presence_penalty": ("presence_penalty", float),
}


class OtelTracer:
    def __init__(self, exporter_names: Sequence[str]) -> None:
        defaults = Resource({"service.name": "llama-gateway", "service.version": __version__})
        resource = Resource.create().merge(defaults).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for exporter in list(map(_exporter, exporter_names)):
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("llama_gateway", __version__)

    def start(self, record: RequestRecord, headers: Mapping[str, str]) -> "OtelTrace | None":
        span = self._tracer.start_span("request", propagate.extract(headers), trace.SpanKind.SERVER)
        return OtelTrace(self._tracer, span, record) if span.is_recording() else None

    def close(self) -> None:
        """Send the remaining spans, but do not wait long for a collector that is down."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)


class OtelTrace:
    def __init__(
        self,
        tracer: trace.Tracer,
        span: trace.Span,
        record: RequestRecord,
        *,
        is_part: bool = False,
    ) -> None:
        record.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        self._tracer = tracer
        self._span = span
        self._context = trace.set_span_in_context(span)
        self._is_part = is_part
        self._has_parts = False
        self._epoch = time.time_ns() - time.monotonic_ns()

    def child(self, record: RequestRecord) -> "OtelTrace":
        self._has_parts = True
        span = self._tracer.start_span("record", self._context)
        return OtelTrace(self._tracer, span, record, is_part=True)

    def called(
        self, route: Route, body: Mapping[str, Any] | None, model: str, *, llama: bool
    ) -> None:
        body = body or {}
        found: dict[str, Any] = {"gen_ai.request.model": model, "gen_ai.response.model": model}
        if isinstance(asked := body.get("model"), str) and asked:
            found["gen_ai.request.model"] = asked[:200]
        if operation := _OPERATIONS.get(route.api):
            found["gen_ai.operation.name"] = operation
        if llama:
            found["gen_ai.provider.name"] = "llama.cpp"
        for field, (name, kind) in _PARAMETERS.items():
            value = body.get(field, math.nan)
            if type(value) in (int, float) and abs(value) < 2**63:  # OTLP has no larger integers.
                found[f"gen_ai.request.{name}"] = kind(value)
        self._span.set_attributes(found)

    def phase(self, name: Phase, start: float, end: float) -> None:
        span = self._tracer.start_span(name, self._context, start_time=self._on_epoch(start))
        span.end(self._on_epoch(end))

    def end(self, record: RequestRecord) -> None:
        span = self._span
        found: dict[str, Any] = {"llama_gateway.request.id": record.id}
        if not self._is_part:
            is_known = record.method in _METHODS
            span.update_name(f"{record.method if is_known else 'HTTP'} {record.route}")
            found["http.request.method"] = record.method if is_known else "_OTHER"
            found |= {"http.route": record.route, "http.response.status_code": record.status}
        if record.backend != NO_BACKEND:
            found["llama_gateway.backend"] = record.backend
        if record.adapter:
            found["llama_gateway.adapter"] = record.adapter
        # Dashboards add up the usage of all spans, so a request does not repeat that of its parts.
        if (record.prompt_tokens or record.generated_tokens) and not self._has_parts:
            found["gen_ai.usage.input_tokens"] = record.prompt_tokens
            found["gen_ai.usage.cache_read.input_tokens"] = record.cached_tokens
            found["gen_ai.usage.output_tokens"] = record.generated_tokens
        if record.crashes:
            found["llama_gateway.crashes"] = record.crashes
        if record.outcome != "ok":
            found["error.type"] = record.outcome
        span.set_attributes(found)
        if record.result == "failed":  # By HTTP's conventions, a 4xx is no error of the server.
            span.set_status(trace.StatusCode.ERROR, record.outcome)
        span.end(self._on_epoch(record.ended))

    def _on_epoch(self, moment: float) -> int:
        return self._epoch + round(moment * 1e9)


def _exporter(name: str) -> SpanExporter:
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry.load()()
        return exporter
    if name == "otlp_proto_http":
        raise ImportError(name)
    raise ValueError(
        f"No exporter is installed for {name!r}. Use OTLP with the protocol http/protobuf, or "
        "install the exporter's package. For gRPC, that is opentelemetry-exporter-otlp-proto-grpc."
    )

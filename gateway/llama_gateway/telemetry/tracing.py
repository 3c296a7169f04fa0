"""Whether requests are traced. OpenTelemetry is imported only if they are."""

import logging
from collections.abc import Mapping
from typing import Any, Protocol

from llama_gateway.routes import Route
from llama_gateway.telemetry.request_log import Phase, RequestRecord

log = logging.getLogger(__name__)


class Trace(Protocol):
    """The span of one request, or of one of its records or pages."""

    def child(self, record: RequestRecord) -> "Trace": ...

    def called(
        self, route: Route, body: Mapping[str, Any] | None, model: str, *, llama: bool
    ) -> None: ...

    def phase(self, name: Phase, start: float, end: float) -> None: ...

    def end(self, record: RequestRecord) -> None: ...


class Tracer(Protocol):
    def start(self, record: RequestRecord, headers: Mapping[str, str]) -> Trace | None:
        """Return None if the request is not sampled."""

    def close(self) -> None: ...


def configured_tracer(environ: Mapping[str, str]) -> Tracer | None:
    """A platform may set OTEL_* for every container, so a problem here is only a warning."""
    if not (names := _exporter_names(environ)):
        return None
    try:
        from llama_gateway.telemetry.otel import OtelTracer

        return OtelTracer(names)
    except ImportError:
        problem = (
            "They need the `otel` extra. In the clone of llama-gateway, run: pip install '.[otel]'"
        )
    except Exception as error:  # The SDK raises whatever a malformed variable leads to.
        problem = str(error)
    log.warning("The OTEL_* variables ask for traces, but none will be sent. %s", problem)
    return None


def _exporter_names(environ: Mapping[str, str]) -> list[str]:
    """The exporters that the standard variables ask for, by the names of their entry points."""

    def otlp(setting: str) -> str:
        names = (f"OTEL_EXPORTER_OTLP_TRACES_{setting}", f"OTEL_EXPORTER_OTLP_{setting}")
        return next(filter(None, (environ.get(name, "").strip() for name in names)), "")

    if environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    listed = environ.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split()
    protocol = otlp("PROTOCOL").lower() or "http/protobuf"
    for_otlp = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}.get(protocol)
    names = listed or (["otlp"] if otlp("ENDPOINT") else [])
    return [(for_otlp or protocol) if name == "otlp" else name for name in names if name != "none"]

"""The module for each API, and the one place where a request's model is chosen."""

from llama_gateway.api import chat, completions, embeddings, messages, native, rerank, responses
from llama_gateway.api.job import Job, Target
from llama_gateway.api.spec import ADD_BACKEND, PLAIN, ApiSpec
from llama_gateway.errors import GatewayError
from llama_gateway.routes import Api, Route

_NO_AUDIO = f"Serve an audio model with its projector (SM_LLAMA_CPP_MMPROJ), or {ADD_BACKEND}"
_NO_MEDIA = f"llama-server makes no speech, images or video, so {ADD_BACKEND}"

APIS: dict[Api, ApiSpec] = {
    Api.CHAT: chat.SPEC,
    Api.COMPLETION: completions.SPEC,
    Api.NATIVE: native.SPEC,
    Api.RESPONSES: responses.SPEC,
    Api.MESSAGES: messages.SPEC,
    Api.EMBEDDING: embeddings.SPEC,
    Api.RERANK: rerank.SPEC,
    Api.TRANSCRIPTION: ApiSpec(generates=True, missing=lambda f: None if f.audio else _NO_AUDIO),
    Api.MEDIA: ApiSpec(has_media=False, missing=lambda features: _NO_MEDIA),
    Api.OTHER: PLAIN,
}


def resolve(job: Job, route: Route) -> Target:
    """Choose the model for a route. A 501 says what to configure if none can serve it."""
    spec, model = APIS[route.api], job.registry.model_for(route)
    if model is None:
        raise not_served(route.path, f"Load a model, or {ADD_BACKEND}")
    if route.queued and model.features.llama and (remedy := spec.missing(model.features)):
        raise not_served(route.path, remedy)
    return job.target(model, route, spec)


def not_served(path: str, remedy: str) -> GatewayError:
    return GatewayError(501, "route_not_served", f"Nothing loaded serves {path}. {remedy}.")

"""OpenAI's chat completions."""

from typing import Any

import orjson

from llama_gateway.api import fields, tokens
from llama_gateway.api.answers.assembly import AssembledChoice, BaseAssembly
from llama_gateway.api.answers.chat_transcript import ChatTranscript
from llama_gateway.api.conversation import messages, tools
from llama_gateway.api.fields import generation, rules
from llama_gateway.api.fields.rules import Edit, Rule, Table, each, harmless, refused, refused_if
from llama_gateway.api.job import Job
from llama_gateway.api.spec import ApiSpec, needs_generator
from llama_gateway.wire.dialect import Document
from llama_gateway.wire.upstream import Upstream


def _check(document: Document, job: Job) -> bool:
    changed = fields.check_messages(document)
    switch = document.get("continue_final_message")
    if isinstance(switch, str) and switch not in ("content", "reasoning_content"):
        changed |= fields.coerce(document, "continue_final_message", bool)
    changed |= generation.check(_TABLE, document, job.features)
    changed |= _give_effort(Edit(document, job.features))
    return changed | tools.apply_choice(document)


def _give_effort(edit: Edit) -> bool:
    """Older engines do not give `reasoning_effort` to the template themselves."""
    if effort := edit.document.get("reasoning_effort"):
        argument = {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
        given = edit.document.get("chat_template_kwargs") or {}
        edit.put("chat_template_kwargs", argument | given)
    return edit.changed


def _logprobs(edit: Edit, value: Any, name: str) -> None:
    if type(value) is int and value > 1:  # Completions ask for alternatives in this way.
        edit.offer("top_logprobs", value)
        edit.put(name, True)
    edit.changed |= fields.coerce(edit.document, name, bool)


def _top_logprobs(edit: Edit, value: Any, name: str) -> None:
    if value == 0 and edit.document.get("logprobs"):
        edit.put(name, 1)  # Asked for no alternative, the engine gives no probability at all.
    elif value == 0 or edit.document.get("logprobs") is False:
        edit.drop(name)
    else:
        edit.offer("logprobs", True)


def _template_arguments(edit: Edit, value: Any, name: str) -> None:
    edit.changed |= fields.coerce(value, "enable_thinking", bool)


def _continue(edit: Edit, value: Any, name: str) -> None:
    if value:  # The engine refuses its own default here.
        edit.offer("add_generation_prompt", False)


def _functions(edit: Edit, value: Any, name: str) -> None:
    if edit.document.get("function_call") != "none":
        raise rules.unsupported(name, "This older form is not served. Send them as 'tools'.")


def _thinking(edit: Edit, value: Any, name: str) -> None:
    """Anthropic's and DeepSeek's `thinking`, OpenRouter's `reasoning`, and Ollama's `think`."""
    given = value if isinstance(value, dict) else {"enabled": value}
    if value in _EFFORTS:
        given = {"effort": value}
    elif value in ("true", "false"):
        given = {"enabled": value == "true"}
    if given.get("exclude"):
        raise rules.unsupported(f"{name}.exclude", _ALWAYS_REASONING)
    switch = given.get("enabled", given.get("type"))
    if switch in (True, False, "enabled", "disabled"):
        messages.template_argument(edit, switch in (True, "enabled"), "enable_thinking")
    if budget := given.get("budget_tokens") or given.get("max_tokens"):
        edit.offer("thinking_budget_tokens", fields.convert(name, budget, int))
    if effort := given.get("effort"):
        edit.offer("reasoning_effort", effort)


def _modalities(edit: Edit, value: Any, name: str) -> None:
    asked = (each for each in generation.as_list(value) if each and not fields.is_blank(each))
    if any(str(each).lower() != "text" for each in asked):
        raise rules.unsupported(name, _TEXT_ONLY)


def _has_media(request: Document) -> bool:
    contents = (message.get("content") for message in request["messages"])
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, dict) and part.get("type") != "text" for part in parts)


_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_TEXT_ONLY = "The engine answers only in text. /v1/audio/speech can have a backend of its own."
_ALWAYS_REASONING = "Reasoning cannot be withheld. It comes apart, in 'reasoning_content'."
_LAST_MESSAGE = "Honoured. See [The last message](#the-last-message)."
_FOR_TEMPLATE = "Given to the chat template."

FIELDS: dict[str, Rule[Edit]] = {
    "messages": Rule("Honoured. See [Messages](#messages).", messages.messages, ()),
    **each("system system_prompt instructions", Rule("The system message.", messages.system)),
    **each("image images", Rule("Added to the last user's message.", messages.images)),
    "tools": Rule("Functions. A `strict` one's [schema](#schemas) is enforced.", messages.tools),
    "tool_prompt": Rule("Added to the system message, beside `tools`.", messages.tool_prompt),
    **each("tool_choice reasoning_effort reasoning_format", rules.HONOURED_IF_SET),
    "chat_template_kwargs": Rule(rules.HONOURED.note, _template_arguments, (*rules.EMPTY, 0)),
    **each("parallel_tool_calls echo", rules.HONOURED),
    "continue_final_message": Rule(_LAST_MESSAGE, _continue),
    "add_generation_prompt": Rule(_LAST_MESSAGE),
    "logprobs": Rule(rules.HONOURED.note, _logprobs),
    "top_logprobs": Rule("Honoured. With 0, one alternative is given.", _top_logprobs),
    **each("enable_thinking guideline", Rule(_FOR_TEMPLATE, messages.template_argument)),
    "documents": Rule(f"{_FOR_TEMPLATE} 400 if it takes none.", messages.template_argument),
    **each("thinking reasoning think", Rule("Its switch, budget and effort.", _thinking)),
    "thinking_token_budget": rules.spelling_of("thinking_budget_tokens"),
    "truncate_prompt_tokens": Rule("400 if the conversation is longer."),
    "functions": Rule("400, unless `function_call` is `none`. Use `tools`.", _functions),
    "function_call": harmless("It applies only to `functions`."),
    "toolConfig": refused("Send them as 'tools'.", unless={"tools": []}),
    "modalities": Rule(f"400, unless it is `text`. {_TEXT_ONLY}", _modalities),
    "audio": refused_if(
        lambda request: not request.get("modalities"),
        "unless `modalities` is `text`",
        refused(_TEXT_ONLY),
    ),
    "web_search_options": refused("There is no search here. Offer a tool.", empty=(None, "")),
    "moderation": refused("No moderation model runs here. Leave this out."),
    "chat_template": refused("The template is set at start, with SM_LLAMA_CPP_CHAT_TEMPLATE."),
    **each(
        "mm_processor_kwargs media_io_kwargs",
        refused_if(
            _has_media,
            "beside media",
            refused("Images are sized at start, with SM_LLAMA_CPP_IMAGE_MAX_TOKENS."),
        ),
    ),
    "include_reasoning": refused(_ALWAYS_REASONING, unless=True),
    "add_special_tokens": harmless("The chat template adds them."),
    "prediction": harmless("It only speeds up OpenAI's own models."),
    "verbosity": harmless("It is a hint to OpenAI's own models."),
    **each("store service_tier safety_identifier", rules.HOSTED),
}
_TABLE = Table(FIELDS | generation.FIELDS)


async def _render(engine: Upstream, document: Document, text: str) -> str | None:
    rendered = await engine.ask_json("/apply-template", document)
    return rendered.get("prompt") if rendered else None


class _ChatAssembly(BaseAssembly):
    def note(self, event: Document) -> None:
        for part in event["choices"]:
            choice = self.latest = self.choices[part["index"]]
            _add_delta(choice, part["delta"])
            if part["finish_reason"]:
                choice.finish_reason = part["finish_reason"]
            elif part["delta"] and "role" not in part["delta"]:
                choice.saw_output(event)
        if "usage" in event:  # It follows the choice's last event, and names no choice itself.
            self.latest.closing = event

    def answer(self) -> bytes:
        choices = self.in_order()
        entries = [
            {"finish_reason": choice.finish_reason, "index": index, "message": _message(choice)}
            for index, choice in choices
        ]
        return orjson.dumps(self.closing() | {"choices": entries, "object": "chat.completion"})


def _add_delta(choice: AssembledChoice, delta: Document) -> None:
    choice.text.append(delta.get("content") or "")
    choice.reasoning.append(delta.get("reasoning_content") or "")
    for part in delta.get("tool_calls", ()):
        blank = {"type": "function", "function": {"name": "", "arguments": ""}}
        call: Document = choice.calls.setdefault(part["index"], blank)
        function = part.get("function", {})
        call["function"]["name"] = function.get("name") or call["function"]["name"]
        call["function"]["arguments"] += function.get("arguments", "")
        if part.get("id"):
            call["id"] = part["id"]


def _message(choice: AssembledChoice) -> Document:
    message: Document = {"role": "assistant", "content": "".join(choice.text)}
    if reasoning := "".join(choice.reasoning):
        message["reasoning_content"] = reasoning
    if choice.calls:
        message["tool_calls"] = [choice.calls[index] for index in sorted(choice.calls)]
    return message


SPEC = ApiSpec(
    generates=True,
    extensible=True,
    missing=needs_generator,
    check=_check,
    prepare=tokens.prepare,
    render=_render,
    assemble=_ChatAssembly.start,
    transcribe=ChatTranscript,
)

"""Check at start that the chat template shows the model what a user wrote."""

import logging
from typing import Any

from llama_gateway.wire.template import Template
from llama_gateway.wire.upstream import Upstream
from llama_supervisor.errors import StartupError
from llama_supervisor.sizing.types import EnginePlan

log = logging.getLogger(__name__)

_TEXT = "7351904"  # No filter in a template changes digits.
_USER = {"role": "user", "content": _TEXT}
# Some templates insist on a system message, and some read only a list of parts.
_CONVERSATIONS = (
    [_USER],
    [{"role": "system", "content": "Be brief."}, _USER],
    [{"role": "user", "content": [{"type": "text", "text": _TEXT}]}],
)
_FLAGS = ("--chat-template", "--chat-template-file")
_SECONDS = 20
_REMEDY = (
    "Set SM_LLAMA_CPP_CHAT_TEMPLATE_FILE to a Jinja template that writes each message's content, "
    "or SM_LLAMA_CPP_CHAT_TEMPLATE to a built-in name such as chatml."
)


def identify(props: dict[str, Any], plan: EnginePlan) -> Template | None:
    if "chat_template" not in props:
        return None
    source = props["chat_template"] + props.get("chat_template_tool_use", "")
    setup = repr([props.get("build_info"), props.get("model_path"), plan.choices])
    return Template(source, setup, props.get("media_marker", ""))


async def check_template(upstream: Upstream, plan: EnginePlan) -> None:
    """A model without a template passes, since the engine then uses ChatML."""
    drops = False
    for messages in _CONVERSATIONS:
        rendered = await upstream.ask_json("/apply-template", {"messages": messages}, _SECONDS)
        if isinstance(rendered, dict) and "prompt" in rendered:
            if _TEXT in rendered["prompt"]:
                return
            drops = True
    given = next((each.flag for each in plan.choices if each.flag in _FLAGS), None)
    which = f"The chat template in {given}" if given else "The model's own chat template"
    if drops:
        raise StartupError(f"{which} leaves the user's message out of the prompt. {_REMEDY}")
    if await upstream.ask("/health") is None:
        return  # The engine has died, which its supervisor will explain.
    if given:
        raise StartupError(f"{which} fails on a plain user's message. {_REMEDY}")
    # A model for one task may take only its own form of message, and callers get a clear error.
    log.warning("%s fails on a plain user's message. %s", which, _REMEDY)


async def chat_preamble(upstream: Upstream) -> str:
    """Many templates add a system message of their own, which all such chats then share."""
    rendered = await upstream.ask_json("/apply-template", {"messages": [_USER]}, _SECONDS)
    return str(rendered.get("prompt")).rpartition(_TEXT)[0] if isinstance(rendered, dict) else ""


async def added_bytes(upstream: Upstream) -> int:
    """The most that the template adds to a short chat. Some add a page after a system message."""
    chats = ({"messages": messages} for messages in _CONVERSATIONS)
    return max(
        [len(await upstream.ask("/apply-template", each, _SECONDS) or b"") for each in chats]
    )


async def continues_unasked(upstream: Upstream) -> bool:
    """The engine continues an assistant's last message, unless --no-prefill-assistant is set."""
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _TEXT}]
    rendered = await upstream.ask_json("/apply-template", {"messages": messages}, _SECONDS)
    return isinstance(rendered, dict) and str(rendered.get("prompt")).endswith(_TEXT)


async def continues_when_asked(upstream: Upstream) -> bool:
    """An engine that knows `continue_final_message` refuses it beside a generation prompt."""
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": f"{_TEXT}, "}]
    chat = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    rendered = await upstream.ask_json("/apply-template", chat, _SECONDS)
    if not (isinstance(rendered, dict) and str(rendered.get("prompt")).endswith(f"{_TEXT}, ")):
        return False
    contradiction = chat | {"add_generation_prompt": True}
    return await upstream.ask("/apply-template", contradiction, _SECONDS) is None

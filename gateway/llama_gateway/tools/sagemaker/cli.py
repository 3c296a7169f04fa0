"""The `sagemaker local` and `sagemaker invoke` commands."""

import argparse
import logging
import os
import re
import socket
import sys
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web

from llama_gateway.tools.sagemaker.invoke import invoke
from llama_gateway.tools.sagemaker.local import Hosting, runtime_app
from llama_supervisor.errors import StartupError


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    try:
        return _serve_local(options) if options.command == "local" else invoke(options)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader has left, as `head` does. The flush at exit must not fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="llama-gateway sagemaker")
    commands = parser.add_subparsers(dest="command", required=True)

    about = "Serve SageMaker Runtime's invoke calls on 127.0.0.1, in front of a container."
    local = commands.add_parser("local", help=about, description=about)
    local.add_argument("--port", type=_port, default=8090, help="default: %(default)s")
    local.add_argument(
        "--target",
        type=_url,
        default="http://127.0.0.1:8080",
        metavar="URL",
        help="a gateway, or anything else with POST /invocations (default: %(default)s)",
    )
    local.add_argument(
        "--scramble-parts",
        type=int,
        nargs="?",
        const=0,
        metavar="SEED",
        help="split and merge a stream's payload parts, to test a parser",
    )

    mode = local.add_mutually_exclusive_group()
    mode.add_argument(
        "--models",
        type=_folder,
        metavar="DIR",
        help="be a multi-model endpoint: TargetModel names a folder or a .tar.gz file in DIR",
    )
    mode.add_argument(
        "--adapter",
        type=_adapter,
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="an adapter for InferenceComponentName=NAME, from a folder or a .tar.gz file",
    )
    local.add_argument(
        "--base-component",
        default="base",
        metavar="NAME",
        help="with --adapter, the component that is the model itself (default: %(default)s)",
    )

    about = "Call an endpoint, and print its tokens as they arrive."
    call = commands.add_parser("invoke", help=about, description=about)
    call.add_argument("endpoint", help="the endpoint's name")
    call.add_argument("prompt", nargs="?", help="a chat message")
    call.add_argument("--body", metavar="FILE", help="send this file as it is; - reads stdin")
    call.add_argument("--max-tokens", type=int, metavar="N", help="limit the answer to a prompt")
    call.add_argument("--content-type", metavar="TYPE", help="default: by FILE's name, else JSON")
    call.add_argument("--route", metavar="PATH", help="such as /v1/audio/speech")
    call.add_argument("--endpoint-url", type=_url, metavar="URL", help="of `sagemaker local`")
    call.add_argument("--region", help="default: from your AWS configuration")
    call.add_argument("--inference-component", metavar="NAME", help="if the endpoint has them")
    call.add_argument("--target-model", metavar="PATH", help="on a multi-model endpoint")
    call.add_argument("--session-id", metavar="ID", help="of a session, or NEW_SESSION")

    if arguments[:1] != ["invoke"]:
        return parser.parse_args(arguments)
    # Only this way of parsing lets options stand between the name and the prompt.
    options = call.parse_intermixed_args(arguments[1:], argparse.Namespace(command="invoke"))
    if (options.prompt is None) == (options.body is None):
        call.error("give either a prompt or --body")
    if options.body and options.max_tokens:
        call.error("--body is sent as it is, so put max_tokens in it")
    return options


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is no port. Give 0 (any free port) to 65535")
    return int(text)


def _folder(text: str) -> Path:
    if not os.path.isdir(path := Path(text).expanduser()):  # noqa: PTH112 (is_dir may raise)
        raise argparse.ArgumentTypeError(f"{text!r} is no folder")
    return path.resolve()


def _adapter(text: str) -> tuple[str, Path]:
    name, _, source = text.partition("=")
    if not (source and re.fullmatch(r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?", name)):
        raise argparse.ArgumentTypeError("give NAME=PATH, with letters, digits or - in NAME")
    if not os.path.exists(path := Path(source).expanduser()):  # noqa: PTH110 (exists may raise)
        raise argparse.ArgumentTypeError(f"{source!r} does not exist")
    return name, path.resolve()


def _url(text: str) -> str:
    try:
        parts = urlsplit(text)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return text
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is no URL like http://127.0.0.1:8080")


def _serve_local(options: argparse.Namespace) -> int:
    try:
        listener = socket.create_server(("127.0.0.1", options.port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise StartupError(f"Port {options.port}: {reason}. Choose another --port.") from None
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    print(f'SageMaker Runtime for {options.target}: use endpoint_url="{url}"', flush=True)
    hosting = Hosting(options.models, dict(options.adapter), options.base_component)
    web.run_app(
        runtime_app(options.target, scramble_seed=options.scramble_parts, hosting=hosting),
        sock=listener,
        backlog=1024,
        print=None,
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=0.5,
    )
    return 0

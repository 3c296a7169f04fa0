"""The `llama-gateway` command. Each subcommand imports only what it needs, to start fast."""

import os
import select
import signal
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from llama_gateway.cli import usage
from llama_gateway.config.settings import load_settings
from llama_gateway.telemetry.logs import configure_logging
from llama_supervisor.environment import corrections
from llama_supervisor.errors import StartupError
from llama_supervisor.printable import printable

_HELP = ("-h", "--help")


def main() -> int:
    try:
        return _run()
    except BrokenPipeError:
        if not _has_reader_left(1):
            raise
        return 128 + signal.SIGPIPE
    finally:
        # Python would fail at exit over what it could not write.
        for descriptor in filter(_has_reader_left, (1, 2)):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _has_reader_left(descriptor: int) -> bool:
    """Whether this is a pipe to a program that has ended, such as `head`."""
    output = select.poll()
    output.register(descriptor, 0)
    return any(event & (select.POLLERR | select.POLLHUP) for _, event in output.poll(0))


def _run() -> int:
    arguments = sys.argv[1:]
    if arguments == ["--version"]:
        from llama_gateway import __version__

        print(f"llama-gateway {__version__}")
        return 0
    if len(arguments) == 1 and arguments[0] in ("help", *_HELP):
        print(usage.COMMANDS)
        return 0
    if arguments[:1] == ["help"] or arguments[1:] == ["help"]:
        arguments = [*(word for word in arguments if word != "help"), "--help"]
    # Flyte runs us under another name, and KServe gives only the engine's arguments.
    if Path(sys.argv[0]).name == "llama-cpp-fserve" or "".join(arguments[:1]).startswith("-"):
        arguments = ["serve", *arguments]
    if not arguments or arguments[0] not in _COMMANDS:
        problem = f"llama-gateway: {arguments[0]!r} is not a command.\n\n" if arguments else ""
        print(problem + usage.COMMANDS, file=sys.stderr)
        return 2
    if arguments[0] in ("serve", "plan") and any(word in _HELP for word in arguments):
        print(usage.describe(arguments[0]))
        return 0
    configure_logging()
    os.environ.update(corrections(os.environ))  # Libraries and child processes read these too.
    try:
        return _COMMANDS[arguments[0]](arguments[1:])
    except StartupError as error:
        print(f"llama-gateway: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _serve(arguments: list[str]) -> int:
    began = time.monotonic()
    for number in (signal.SIGTERM, signal.SIGINT):  # The event loop takes these over later.
        signal.signal(number, lambda *_: sys.exit(0))

    from llama_gateway.cli.hangup import survive_early_hangups
    from llama_gateway.http.listen import default_host, listen
    from llama_supervisor.flags.listen import listen_address

    survive_early_hangups()
    settings = load_settings(os.environ)
    host, port = listen_address(arguments, os.environ)
    sockets = listen(host or settings.host or default_host(), port, settings.client_timeout)

    from llama_gateway.cli.server import serve

    serve(sockets, arguments, settings, began)
    return 0


def _command(module: str) -> Callable[[list[str]], int]:
    """A command that is the `main` of one of our modules."""
    return lambda arguments: import_module(f"llama_gateway.{module}").main(arguments)


_COMMANDS: dict[str, Callable[[list[str]], int]] = {
    "serve": _serve,
    "plan": _command("cli.plan"),
    "convert": _command("cli.convert"),
    "engine": _command("cli.engine"),
    "tune": _command("tools.tune.cli"),
    "bench": _command("tools.load.cli"),
    "batch": _command("tools.batch.cli"),
    "status": _command("tools.status.cli"),
    "reload": _command("tools.reload"),
    "cache": _command("tools.cache.cli"),
    "sagemaker": _command("tools.sagemaker.cli"),
}

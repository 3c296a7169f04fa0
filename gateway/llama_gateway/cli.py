"""The `llama-gateway` command. Each subcommand imports only what it needs, to start fast."""

import argparse
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from llama_gateway import usage
from llama_gateway.settings import load_settings
from llama_gateway.telemetry.logs import configure_logging
from llama_supervisor.environment import corrections
from llama_supervisor.errors import StartupError
from llama_supervisor.printable import printable

_HELP = ("-h", "--help")


def main() -> int:
    try:
        return _run()
    except BrokenPipeError:
        if not _has_reader_left():
            raise
        return 128 + signal.SIGPIPE
    finally:
        if _has_reader_left():  # Python would complain at exit of what it could not write.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _has_reader_left() -> bool:
    """Whether standard output is a pipe to a program that has ended, such as `head`."""
    output = select.poll()
    output.register(1, 0)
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

    from llama_gateway.http.listen import listen
    from llama_gateway.serving.hangup import survive_early_hangups
    from llama_supervisor.flags.listen import listen_address

    survive_early_hangups()
    settings = load_settings(os.environ)
    host, port = listen_address(arguments, os.environ)
    sockets = listen(host or settings.host, port, settings.client_timeout)

    from llama_gateway.server import serve

    serve(sockets, arguments, settings, began)
    return 0


def _plan(arguments: list[str]) -> int:
    import shlex
    from tempfile import gettempdir

    from llama_gateway.loading.declarations import read_declarations
    from llama_gateway.loading.plan import engine_specs, plan_models, share_of, socket_paths
    from llama_gateway.loading.report import memory_report
    from llama_gateway.serving.budget import Budget
    from llama_supervisor.flags.listen import listen_address
    from llama_supervisor.machine import is_in_memory, read_machine
    from llama_supervisor.plan.describe import describe
    from llama_supervisor.plan.resolve import resolve_engines

    settings = load_settings(os.environ)
    host, port = listen_address(arguments, os.environ)
    declared = read_declarations(arguments, settings.config)
    machine = read_machine(allowed=settings.memory)
    wanted = [spec for spec in declared.backends if spec.is_default or not spec.on_demand]
    engines = resolve_engines(engine_specs(wanted), settings.engine)
    models = declared.models(has_main=not engines[0].lacks_model)
    specs = [spec for spec in models if not spec.on_demand]
    later = [spec.name for spec in models if spec.on_demand]
    engines = [each for each in engines if not (each.lacks_model or each.starts_often)]
    budget = Budget(machine.memory, prompts_in_memory=is_in_memory(Path(gettempdir()).resolve()))
    sockets = socket_paths("/PRIVATE")
    room = share_of(budget.available, engines, len(later))
    plans = plan_models(specs, engines, machine, room, sockets, "/PRIVATE/prompts", {})
    print(f"The gateway listens on {host or settings.host or 'all interfaces'}, port {port}.")
    for plan in plans:
        routes = ", ".join(route.path for route in plan.routes)
        print(f"\nBackend {plan.name}" + (f" serves {routes}" if routes else ""))
        if plan.engine:
            print(describe(plan.engine))
        elif plan.launch:  # Another program's arguments may hold secrets, so they are left out.
            print(f"Runs {shlex.quote(plan.launch.argv[0])}, reached at {plan.address}")
        else:
            print(f"Reached at {plan.address}")
    if later:
        print(f"\nLoaded on demand: {', '.join(later)}")
    print("", *memory_report(machine, budget.set_aside, plans), sep="\n")
    return 0


def _engine(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="llama-gateway engine", description="Get a llama-server.")
    actions = parser.add_subparsers(dest="action", required=True)
    about = "Install the pinned conda-forge build into the cache, and print its path."
    actions.add_parser("install", help=about, description=about)
    about = "Compile llama-server for this machine. Later starts use the result."
    build = actions.add_parser("build", help=about, description=about)
    origin = build.add_mutually_exclusive_group()
    origin.add_argument("--ref", help="a commit, tag or branch of llama.cpp (default: the pin)")
    origin.add_argument("--source", type=Path, metavar="DIR", help="a llama.cpp source tree")
    build.add_argument("--cuda-arch", metavar="LIST", help="build for CUDA, such as '80;86;89'")
    options = parser.parse_args(arguments)
    if options.action == "install":
        from llama_supervisor.binary.install import install_engine

        print(install_engine())
    else:
        from llama_supervisor.binary.build import build_engine

        print(build_engine(options.ref, options.source, options.cuda_arch))
    return 0


def _tool(name: str) -> Callable[[list[str]], int]:
    """A command that is the `main` of tools/NAME/cli.py."""
    return lambda arguments: import_module(f"llama_gateway.tools.{name}.cli").main(arguments)


_COMMANDS: dict[str, Callable[[list[str]], int]] = {
    "serve": _serve,
    "plan": _plan,
    "engine": _engine,
    "tune": _tool("tune"),
    "bench": _tool("load"),
    "batch": _tool("batch"),
    "status": _tool("status"),
    "cache": _tool("cache"),
    "sagemaker": _tool("sagemaker"),
}

"""The plan of one backend, and the child process that works the plans out.

Planning may download and convert for minutes, with libraries that weigh more than the whole
gateway. In a child it can be killed at any moment, and it leaves no memory behind.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from llama_gateway.proxy.routes import Route
from llama_supervisor.errors import StartupError
from llama_supervisor.launch import LaunchPlan
from llama_supervisor.plan.types import EnginePlan
from llama_supervisor.process.exits import explain_exit
from llama_supervisor.process.lifetime import die_with_parent


@dataclass(frozen=True)
class BackendPlan:
    name: str
    address: str  # the path of a Unix socket, or a URL
    routes: tuple[Route, ...]  # the primary declares none and gets all that are left
    launch: LaunchPlan | None = None  # None for a URL, which is not ours to supervise
    engine: EnginePlan | None = None  # set for a llama-server
    slots: int = 1  # a llama-server reports its own
    api_key: str | None = field(default=None, repr=False)


def start_planner(arguments: Sequence[str], sockets: str) -> subprocess.Popen[bytes]:
    # -P, because the working directory may be a model folder, whose code must never run.
    planner = subprocess.Popen(
        [sys.executable, "-P", "-m", "llama_gateway.planner", sockets],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=die_with_parent(),
    )
    assert planner.stdin is not None
    with planner.stdin:
        planner.stdin.write(b"".join(os.fsencode(each) + b"\0" for each in arguments))
    return planner


def await_plans(planner: subprocess.Popen[bytes]) -> list[BackendPlan]:
    assert planner.stdout is not None
    with planner.stdout:
        output = planner.stdout.read()
    if (code := planner.wait()) != 0:
        raise StartupError(f"The process that prepares the model {explain_exit(code, '')}")
    result: list[BackendPlan] | StartupError = pickle.loads(output)
    if isinstance(result, StartupError):
        raise result
    return result

from signal import SIGKILL, SIGSEGV

import pytest

from llama_gateway.errors import GatewayError
from llama_gateway.scheduling.types import Isolation
from llama_gateway.serving.crashes import CrashHistory
from llama_supervisor.errors import StartupError


def test_a_crash_loop_backs_off_and_ends():
    history = CrashHistory(3)
    assert [history.record([], 1, 0, now) for now in range(3)] == [0.1, 0.2, 0.4]
    with pytest.raises(StartupError, match="Giving up after 3 restarts"):
        history.record([], 1, 0, 3)


def test_rare_crashes_never_spend_the_restarts():
    history = CrashHistory(2)
    assert {history.record([], 1, 399, n * 400) for n in range(20)} == {0.1}


def test_crashes_that_one_request_caused_spend_no_restart():
    history = CrashHistory(1)
    history.record([b"bad", b"good"], -SIGSEGV, 0, 0)
    assert not history.needs_self_test
    history.record([b"bad"], -SIGSEGV, 0, 1)
    assert history.needs_self_test
    history.record([], -SIGSEGV, 0, 2)
    with pytest.raises(StartupError):
        history.record([], -SIGSEGV, 0, 3)


@pytest.mark.parametrize(("code", "blamed"), [(-SIGSEGV, True), (-SIGKILL, False)])
def test_one_kill_from_outside_blames_nobody(code, blamed):
    history = CrashHistory(1)
    history.record([b"alone"], code, 0, 0)
    assert history.needs_self_test is blamed


def test_a_body_that_keeps_crashing_runs_alone_and_is_then_quarantined_for_a_while():
    history = CrashHistory(9)
    history.record([b"bad", b"good"], -SIGSEGV, 0, 0)
    assert history.isolation(b"good", 1, is_replay=True) is Isolation.BRIEF
    assert history.isolation(b"good", 1, is_replay=False) is Isolation.NONE
    history.record([b"bad"], -SIGSEGV, 0, 1)
    history.clear(b"good")
    assert history.isolation(b"good", 2, is_replay=True) is Isolation.NONE
    assert history.isolation(b"bad", 2, is_replay=False) is Isolation.FULL
    history.record([b"bad"], -SIGSEGV, 0, 3)
    with pytest.raises(GatewayError, match="crashed the engine 3 times"):
        history.isolation(b"bad", 4, is_replay=False)
    assert history.isolation(b"bad", 700, is_replay=False) is Isolation.NONE

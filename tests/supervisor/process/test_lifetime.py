import os

import pytest
import uvloop

from llama_supervisor.process.lifetime import reap_unknown_children, start_process


def block_until_exit(pid):
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)


@pytest.mark.skipif(not hasattr(os, "waitid"), reason="only Linux runs the gateway as PID 1")
def test_the_reaper_takes_an_orphan_but_never_the_exit_of_our_own_child():
    async def scenario():
        own = await start_process("sleep", "60")
        own.kill()
        block_until_exit(own.pid)
        for _ in range(3):  # The loop has had no turn in which to collect it.
            reap_unknown_children()
        block_until_exit(own.pid)
        assert await own.wait() == -9

        orphan = os.posix_spawnp("true", ["true"], os.environ)
        block_until_exit(orphan)
        reap_unknown_children()
        with pytest.raises(ChildProcessError):
            os.waitpid(orphan, os.WNOHANG)

    uvloop.run(scenario())

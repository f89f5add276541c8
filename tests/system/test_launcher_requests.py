"""This test checks the kernel's requests to its supervisor."""

import pytest
from support import marks


@marks.posix
@pytest.mark.once
def test_a_finalizer_may_make_a_request_while_another_is_being_sent(script):
    done = script(
        """
        import nbpar
        from nbpar.runtime.pool.local import POOL
        from nbpar.system.posix import channel

        def send_handles(end, handles, send=channel.send_handles):
            if handles:  # The collector could run a lock's finalizer at this point.
                POOL._launcher.kill([])
            send(end, handles)

        channel.send_handles = send_handles
        print(nbpar.map(abs, [-1], workers=1, quiet=True))
        """
    )
    assert (done.stdout, done.stderr) == ("[1]\n", "")

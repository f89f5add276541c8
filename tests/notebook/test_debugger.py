"""These tests attach Jupyter's debugger to a kernel, as JupyterLab does."""

import itertools

import pytest
from support import marks
from support.kernel import PATIENCE

pytestmark = [
    marks.needs("debugpy"),
    pytest.mark.full,
    pytest.mark.once,
    pytest.mark.local("The debugger is in the kernel."),
]

#: Each cell has its breakpoint on line 3, where ``here`` is 7.
CELLS = [
    "%%nbpar --workers 0\nhere = 7\nprint(here)",
    "%%nbpar --workers 0 --loop\nfor here in [7]:\n    print(here)",
    "def work(here):\n    pass\n    print(here)\nnbpar.map(work, [7], workers=0);",
]


class Debugger:
    """This is the front end's side of the debugger."""

    def __init__(self, kernel):
        self._client, self._numbers = kernel.client, itertools.count(1)
        self.ask("initialize", clientID="jupyterlab", adapterID="python", linesStartAt1=True)
        self.ask("attach")

    def ask(self, command, **arguments):
        request = {"type": "request", "seq": next(self._numbers), "command": command}
        message = self._client.session.msg("debug_request", request | {"arguments": arguments})
        self._client.control_channel.send(message)
        reply = self._client.control_channel.get_msg(timeout=PATIENCE)["content"]
        assert reply["success"], reply
        return reply.get("body")

    def wait_for_stop(self):
        """Return the thread that has stopped at a breakpoint."""
        while True:
            content = self._client.get_iopub_msg(timeout=PATIENCE)["content"]
            assert "text" not in content, f"The breakpoint was passed: {content}"
            if content.get("event") == "stopped":
                return content["body"]["threadId"]


def test_runs_work_with_the_debugger_and_stop_at_breakpoints_with_no_workers(new_kernel):
    nb = new_kernel()
    debugger = Debugger(nb)
    debugger.ask("configurationDone")
    start_afresh = "nbpar.shutdown(); nbpar.map(abs, [-1], workers=1)"
    assert nb.eval(start_afresh) == [1]
    for cell in CELLS:
        path = debugger.ask("dumpCell", code=cell)["sourcePath"]
        debugger.ask("setBreakpoints", source={"path": path}, breakpoints=[{"line": 3}])
        nb.start(cell)
        thread = debugger.wait_for_stop()
        frame = debugger.ask("stackTrace", threadId=thread)["stackFrames"][0]
        assert (frame["source"]["path"], frame["line"]) == (path, 3)
        assert debugger.ask("evaluate", expression="here", frameId=frame["id"])["result"] == "7"
        debugger.ask("continue", threadId=thread)
        assert nb.listen().stdout == "7\n"
    debugger.ask("disconnect", restart=False, terminateDebuggee=False)
    assert nb.eval(start_afresh) == [1]

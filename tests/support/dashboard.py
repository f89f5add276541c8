"""This module reads the views that a running cell sends to its dashboard widget."""

#: A cell with this line runs until the test makes the file `go`.
WAIT = "while not os.path.exists('go'): time.sleep(0.02)"


def views(reply):
    states = (
        m["content"].get("data", {}).get("state", {})
        for m in reply.messages
        if m["msg_type"].startswith("comm")
    )
    return [state["view"] for state in states if "view" in state]

"""`%nbpar doctor` shows the report, with the one check that only the browser can answer."""

from typing import Any

from IPython import get_ipython
from IPython.display import display

from nbpar import doctor
from nbpar.doctor.findings import ok, warning

_PROBE = "export default { render: ({ model }) => void model.send('drawn') };"
_UNANSWERED = warning(
    "has not drawn a test widget yet",
    "It answers when no cell is running. If this line stays, save and reload the page, then try "
    "again. Without widgets, progress shows as text.",
)


def show() -> str:
    """Display the report, or return it as text where there is no browser to ask."""
    findings, in_kernel = doctor.examine(), hasattr(get_ipython(), "kernel")
    if not in_kernel or findings["widget"].verdict is not doctor.Verdict.OK:
        return doctor.report(findings, colour=in_kernel)
    import anywidget

    def page(browser: doctor.Finding) -> dict[str, str]:
        return {"text/plain": doctor.report({**findings, "browser": browser}, colour=True)}

    def on_drawn(*_: Any) -> None:
        text.update(page(ok("draws widgets")), raw=True)
        # A saved notebook should not refer to a widget that will be gone.
        place.update({"text/plain": ""}, raw=True)
        probe.layout.close()
        probe.close()

    probe = type("Probe", (anywidget.AnyWidget,), {"_esm": _PROBE, "__repr__": lambda _: ""})()
    probe.on_msg(on_drawn)
    text = display(page(_UNANSWERED), raw=True, display_id=True)
    place = display(probe, display_id=True)
    return ""

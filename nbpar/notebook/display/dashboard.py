"""The dashboard shows a view in a cell's output: as a widget, and as text where that cannot render.

These are two displays, because updating a display that holds a widget rebuilds the widget.
"""

import html
import re
import secrets
import time
from collections.abc import Callable
from typing import Any

from IPython.display import display

from .text import as_text
from .view import View

_WIDGET = "application/vnd.jupyter.widget-view+json"
_NOTHING = {"text/plain": ""}
_TEXT_INTERVAL = 0.9


def _muted(text: str, kind: str) -> str:
    markup = re.sub("`([^`]+)`", r"<code>\1</code>", html.escape(text))
    style = "color: var(--jp-ui-font-color2, #777); font-size: var(--jp-ui-font-size1, 13px)"
    style += "; white-space: pre-wrap"
    return f'<div class="{kind} tex2jax_ignore" style="{style}">{markup}</div>'


def remark(text: str) -> None:
    """Show a grey line. Standard error would be red, which beginners take for a failure."""
    data = {"text/plain": text, "text/html": _muted(text, "nbpar-remark")}
    display(data, raw=True, metadata={"nbpar": {"remark": True}})


class Dashboard:
    """This is a live view in one cell's output."""

    def __init__(self) -> None:
        self._marker = f"nbpar-text-{secrets.token_hex(6)}"
        self._widget: Any = None
        self._widget_display: Any = None
        self._text_display: Any = None
        self._text_due = 0.0

    def show(self, view: View) -> None:
        """Show or update the view. Only the cell's own thread may call this."""
        if self._widget is None:
            from .widget import Widget  # It is slow to import, and short runs never need it.

            self._widget = Widget(view=view, fallback=self._marker)
            model = {"version_major": 2, "version_minor": 0, "model_id": self._widget.model_id}
            self._widget_display = display({_WIDGET: model, **_NOTHING}, raw=True, display_id=True)
        self.update_widget(view)
        if time.monotonic() >= self._text_due:
            self._text_due = time.monotonic() + _TEXT_INTERVAL
            text = as_text(view)
            self._publish(text, f'<pre class="{self._marker}">{html.escape(text)}</pre>')

    def update_widget(self, view: View) -> None:
        """Update only the widget. Any thread may, since its messages do not depend on the cell."""
        if widget := self._widget:
            widget.view = view

    def on_close(self, callback: Callable[[], None]) -> None:
        self._widget.on_msg(lambda *_: callback())

    def collapse(self, line: str) -> None:
        """Replace the dashboard with one line, which needs no kernel and no widget."""
        widget, self._widget = self._widget, None
        if self._widget_display:
            self._widget_display.update(_NOTHING, raw=True)
        if widget:
            widget.layout.close()
            widget.close()
        self._publish(line, _muted(line, "nbpar-summary"))

    def _publish(self, text: str, markup: str) -> None:
        data = {"text/plain": text, "text/html": markup}
        if self._text_display is None:
            self._text_display = display(data, raw=True, display_id=True)
        else:
            self._text_display.update(data, raw=True)

"""A live view in a cell's output: the widget, and text for where widgets cannot render.

They are two displays, because updating one that holds a widget rebuilds the widget.
"""

from __future__ import annotations

import html
import re
import secrets
import time
from collections.abc import Callable
from typing import Any

from IPython.display import display

from .view import View, as_text

_WIDGET = "application/vnd.jupyter.widget-view+json"
_NOTHING = {"text/plain": ""}
_TEXT_EVERY = 0.9


def _muted(text: str, kind: str) -> str:
    style = "color: var(--jp-ui-font-color2, #777); font-size: var(--jp-ui-font-size1, 13px)"
    markup = re.sub("`([^`]+)`", r"<code>\1</code>", html.escape(text))
    return (
        f'<div class="{kind} tex2jax_ignore" style="{style}; white-space: pre-wrap">{markup}</div>'
    )


def remark(text: str) -> None:
    """A grey line. Standard error would be red, which beginners take for a failure."""
    data = {"text/plain": text, "text/html": _muted(text, "nbpar-remark")}
    display(data, raw=True, metadata={"nbpar": {"remark": True}})


class Dashboard:
    def __init__(self) -> None:
        self._marker = f"nbpar-text-{secrets.token_hex(6)}"
        self._widget: Any = None
        self._place: Any = None
        self._text: Any = None
        self._text_due = 0.0

    def show(self, view: View) -> None:
        """Call from the cell's own thread."""
        if self._widget is None:
            from .widget import Widget  # slow to import, and short runs never need it

            self._widget = Widget(view=view, fallback=self._marker)
            model = {"version_major": 2, "version_minor": 0, "model_id": self._widget.model_id}
            self._place = display({_WIDGET: model, **_NOTHING}, raw=True, display_id=True)
        self.update_widget(view)
        if time.monotonic() >= self._text_due:
            self._text_due = time.monotonic() + _TEXT_EVERY
            text = as_text(view)
            self._publish(text, f'<pre class="{self._marker}">{html.escape(text)}</pre>')

    def update_widget(self, view: View) -> None:
        """Safe from any thread: a widget's messages find their way whichever cell is running."""
        if widget := self._widget:
            widget.view = view

    def on_close(self, callback: Callable[[], None]) -> None:
        self._widget.on_msg(lambda *_: callback())

    def fold(self, line: str) -> None:
        """Leave one line that needs no kernel, and no widget."""
        widget, self._widget = self._widget, None
        if self._place:
            self._place.update(_NOTHING, raw=True)
        if widget:
            widget.layout.close()
            widget.close()
        self._publish(line, _muted(line, "nbpar-summary"))

    def _publish(self, text: str, markup: str) -> None:
        data = {"text/plain": text, "text/html": markup}
        if self._text is None:
            self._text = display(data, raw=True, display_id=True)
        else:
            self._text.update(data, raw=True)

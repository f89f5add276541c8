"""The dashboard shows a view in a cell's output, as a dated text with a widget in front of it.

A widget's own output is only a reference to a model in the kernel. If that is saved, it later shows
as "model not found". So the widget is never displayed. The cell gets two plain HTML outputs: an
empty anchor, and the text. The widget's front end finds the anchor, draws itself there, and hides
the text. Where it does not run, or the kernel is gone, the text is what remains.

A page that is reloaded during a run shows what was last saved, and gets no more outputs for that
cell. It does ask for the widgets' models once the kernel is free. So the model of a long run stays
for a while after the run, and gives such a page the run's last line.

Colab and VS Code are the exceptions. There the anchor is an ordinary widget output, because they
run a widget's code in the place where it is displayed.

An interrupt waits while any of this is sent. In the kernel's code for output, it could be lost or
leave a lock held.
"""

import html
import re
import secrets
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from IPython import get_ipython
from IPython.display import display

from nbpar.runtime.common import interrupts
from nbpar.runtime.common.protocol import Display
from .clearing import ClearWatcher, Mark, watcher_of
from .text import as_text
from .view import View

_WIDGET = "application/vnd.jupyter.widget-view+json"
_NOTHING = {"text/plain": ""}
#: The text is updated at most once in this many seconds.
TEXT_INTERVAL = 0.9
#: The models of the last few widgets that were open for this many seconds are kept for a reload.
_RELOAD_SECONDS, _KEPT_MODELS = 2.0, 10
_kept: deque[Any] = deque()


def _muted(text: str, kind: str) -> dict[str, str]:
    markup = re.sub("`([^`]+)`", r"<code>\1</code>", html.escape(text))
    style = "color: var(--jp-ui-font-color2, #777); font-size: var(--jp-ui-font-size1, 13px)"
    style += "; white-space: pre-wrap"
    markup = f'<div class="{kind} tex2jax_ignore" style="{style}">{markup}</div>'
    return {"text/plain": text, "text/html": markup}


def remark_of(text: str) -> Display:
    """Return a grey line. Standard error would be red, which beginners take for a failure."""
    return Display(_muted(text, "nbpar-remark"), {"nbpar": {"remark": True}})


@interrupts.deferred()
def publish(shown: Display) -> None:
    """Show or update a display, as the running cell's own code would."""
    data, metadata, display_id, update = shown
    display(data, raw=True, metadata=metadata, display_id=display_id, update=update)


class _Output:
    """This is one output that can be replaced, and that comes back after `clear_output`."""

    def __init__(self, clears: ClearWatcher, send: Callable[[Display], None]) -> None:
        self._clears, self._send = clears, send
        self._data: dict[str, Any] = _NOTHING
        self._id = ""
        self._mark: Mark | None = None

    def set(self, data: dict[str, Any], *, is_urgent: bool = False) -> None:
        """Show this data. Only if it ``is_urgent`` may that set off a waiting `clear_output`."""
        self._data = data
        if not self.is_missing():
            self._send(self.as_update())
        elif is_urgent:
            self._display()
        else:
            self.restore()

    def as_update(self) -> Display:
        return Display(self._data, {}, self._id, update=True)

    def restore(self) -> None:
        if self._data is not _NOTHING and self.is_missing() and self._clears.can_add_to(self._mark):
            self._display()

    def is_missing(self) -> bool:
        return self._mark is None or self._clears.has_erased(self._mark)

    @interrupts.deferred()
    def _display(self) -> None:
        self._id = secrets.token_hex(16)
        publish(Display(self._data, {}, self._id))
        self._mark = self._clears.mark()


class Dashboard:
    """This is a live view in one cell's output. After it has folded, it can open again."""

    def __init__(self, update: Callable[[Display], None] = publish) -> None:
        """A dashboard that outlives its cell has its own way to ``update`` a display."""
        self._clears = watcher_of(get_ipython().kernel.session)
        self._anchor, self._text = _Output(self._clears, update), _Output(self._clears, update)
        self.marker = secrets.token_hex(6)
        self._widget: Any = None
        self.is_open = False
        self._opened_at = self._text_due = 0.0

    @interrupts.deferred()
    def show(self, view: View) -> None:
        """Show or update the view. Only the cell's own thread may open the dashboard."""
        if is_opening := not self.is_open:
            self.is_open, self._opened_at, self._text_due = True, time.monotonic(), 0.0
            self._clears.before_waiting.append(self.restore)
            self._open_widget(view)
        self.update_widget(view)
        if time.monotonic() >= self._text_due:
            self._text_due = time.monotonic() + TEXT_INTERVAL
            text = as_text(view)
            markup = f'<pre class="nbpar-text-{self.marker}">{html.escape(text)}</pre>'
            self._text.set({"text/plain": text, "text/html": markup}, is_urgent=is_opening)

    def _open_widget(self, view: View) -> None:
        try:
            from .widget import Widget  # It is slow to import, and short runs never need it.
        except ImportError:
            return  # The text serves alone.
        if colab := sys.modules.get("google.colab.output"):
            colab.enable_custom_widget_manager()
        if self._widget:
            _close(self._widget)
        self._widget = Widget(view=view, marker=self.marker)
        anchor = f'<div class="nbpar-anchor-{self.marker}"></div>'
        data: dict[str, Any] = {**_NOTHING, "text/html": anchor}
        if colab or "__vsc_ipynb_file__" in get_ipython().user_ns:
            model_id = self._widget.model_id
            data[_WIDGET] = {"version_major": 2, "version_minor": 0, "model_id": model_id}
        self._anchor.set(data, is_urgent=True)

    def update_widget(self, view: View) -> None:
        """Update only the widget. Any thread may, since its messages do not depend on the cell."""
        if self.is_open and (widget := self._widget):
            widget.view = view

    def on_button(self, callback: Callable[[], None]) -> None:
        if self._widget:
            self._widget.on_msg(lambda *_: callback())

    def text_as_update(self) -> Display:
        return self._text.as_update()

    def is_erased(self) -> bool:
        return self._text.is_missing()

    def restore(self) -> None:
        """Show the dashboard again if `clear_output` has erased it. Only the cell's thread may."""
        self._anchor.restore()
        self._text.restore()

    @interrupts.deferred()
    def collapse(self, line: str) -> None:
        """Replace the dashboard with one line, which needs no kernel and no widget."""
        was_open, self.is_open = self.is_open, False
        if was_open:
            self._clears.before_waiting.remove(self.restore)
            self._anchor.set(_NOTHING)
        self._text.set(_muted(line, "nbpar-summary") if line else _NOTHING)
        if widget := self._widget:
            widget.last_line = line
            if was_open and time.monotonic() - self._opened_at < _RELOAD_SECONDS:
                self._widget = None
                _close(widget)
            elif was_open:
                _keep(widget)


def _keep(widget: Any) -> None:
    _kept.append(widget)
    if len(_kept) > _KEPT_MODELS:
        _close(_kept[0])


def _close(widget: Any) -> None:
    if widget in _kept:
        _kept.remove(widget)
    widget.layout.close()
    widget.close()

"""This is the kernel's side of the widget. Its front end is in `nbextension`."""

from pathlib import Path

import anywidget
import traitlets

from nbpar.transfer.code.code_names import PACKAGE_FOLDER

_PACKAGE = Path(PACKAGE_FOLDER)
# The front end is beside the package in a checkout, and inside it in a wheel.
_PLACES = _PACKAGE / "nbextension", _PACKAGE.parent / "nbextension"
_FRONT_END = next(folder for folder in _PLACES if (folder / "widget.js").exists())


class Widget(anywidget.AnyWidget):  # type: ignore[misc]
    """This is the widget's model, which holds the view that the browser draws."""

    _esm = (_FRONT_END / "widget.js").read_text("utf-8")
    _css = (_FRONT_END / "widget.css").read_text("utf-8")
    view = traitlets.Any().tag(sync=True)
    #: This is in the CSS classes of the dashboard's two outputs, by which the widget finds them.
    marker = traitlets.Unicode().tag(sync=True)
    #: This is the line that the dashboard has folded into, for a page that was reloaded meanwhile.
    last_line = traitlets.Unicode(None, allow_none=True).tag(sync=True)

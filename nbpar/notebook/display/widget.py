"""The widget's model. Its front end is in `nbextension`."""

from __future__ import annotations

from pathlib import Path

import anywidget
import traitlets

from nbpar.transfer.code.code_names import PACKAGE_FOLDER

_PACKAGE = Path(PACKAGE_FOLDER)
# Beside the package in a checkout, and inside it in a wheel.
_FRONT_END = next(
    folder
    for folder in (_PACKAGE / "nbextension", _PACKAGE.parent / "nbextension")
    if (folder / "widget.js").exists()
)


class Widget(anywidget.AnyWidget):  # type: ignore[misc]
    _esm = (_FRONT_END / "widget.js").read_text("utf-8")
    _css = (_FRONT_END / "widget.css").read_text("utf-8")
    view = traitlets.Any().tag(sync=True)
    #: The class of the text that stands in for the widget, which hides it when it renders.
    fallback = traitlets.Unicode().tag(sync=True)

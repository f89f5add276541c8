"""This module turns an object into Jupyter's display data without importing IPython."""

import base64
import contextlib
import io
import sys
from typing import Any

_METHODS = {
    "_repr_html_": "text/html",
    "_repr_markdown_": "text/markdown",
    "_repr_svg_": "image/svg+xml",
    "_repr_png_": "image/png",
    "_repr_jpeg_": "image/jpeg",
    "_repr_latex_": "text/latex",
    "_repr_json_": "application/json",
}
#: A widget is left out, because its model would be in the wrong process.
_WIDGET = "application/vnd.jupyter.widget-view+json"


def _split(answer: Any) -> tuple[Any, Any]:
    return answer if isinstance(answer, tuple) and len(answer) == 2 else (answer, None)


def bundle(obj: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return an object's data and metadata by MIME type, as Jupyter defines them."""
    data: dict[str, Any] = {"text/plain": repr(obj)}
    metadata: dict[str, Any] = {}
    figure = getattr(sys.modules.get("matplotlib.figure"), "Figure", ())
    if isinstance(obj, figure):
        obj.savefig(png := io.BytesIO(), format="png", bbox_inches="tight")
        data["image/png"] = png.getvalue()
    elif not isinstance(obj, type):
        for method, mime in {**_METHODS, "_repr_mimebundle_": ""}.items():
            if not hasattr(type(obj), method):
                continue
            with contextlib.suppress(NotImplementedError):
                arguments = {} if mime else {"include": None, "exclude": None}
                content, extra = _split(getattr(obj, method)(**arguments))
                if content is not None:
                    data.update({mime: content} if mime else content)
                if extra:
                    metadata.update({mime: extra} if mime else extra)
    data.pop(_WIDGET, None)
    encoded = {m: base64.b64encode(c).decode() for m, c in data.items() if isinstance(c, bytes)}
    return data | encoded, metadata

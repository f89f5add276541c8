"""This test watches the widget in JupyterLab and Notebook 7. With CI set, it must have a browser."""

import os

import nbformat
import pytest
from support import browser
from support.browser import WIDGET, Server, command, find_chromium
from support.kernel import wait_until

CELLS = [
    "%load_ext nbpar\nimport nbpar, os, time\nprint(nbpar.__file__)",
    """def grow(item):
    kept = []
    while len(kept) < 300 and not os.path.exists(STOP):
        kept.append((b"x" * (1 << 20), open(os.devnull))); time.sleep(0.1)
nbpar.map(grow, ["<img src=x onerror=document.title='markup'>", "b"], workers=2)""",
]


@pytest.fixture(scope="module")
def chromium():
    if not find_chromium():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on PATH")
    with browser.chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def server(chromium, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("jupyter"))
    yield server
    server.close()


@pytest.mark.browser
@pytest.mark.timeout(240)
@pytest.mark.parametrize("app", ["lab", "notebook"])
@pytest.mark.full
def test_the_numbers_change_while_the_cell_runs_and_a_summary_is_saved(chromium, server, app):
    page = chromium.new_page(viewport={"width": 1200, "height": 900})
    page.set_default_timeout(60_000)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    server.open(page, app, f"{app}.ipynb", [f"STOP = {app!r}\n{CELLS[0]}", CELLS[1]])
    command(page, "notebook:run-all-cells")

    for column in ("private", "fds"):
        figure, seen = page.locator(f".nbpar td.nbpar-{column}").first, set()
        wait_until(lambda figure=figure, seen=seen: seen.add(figure.inner_text()) or len(seen) > 3)
    assert str(server.site) in page.locator(".jp-OutputArea-output").first.inner_text()
    assert "<img src=x" in " ".join(page.locator(".nbpar td.nbpar-item").all_text_contents())
    assert page.locator(".nbpar img").count() == 0
    assert page.locator("pre[class^=nbpar-text]").is_hidden()

    def colours():
        return page.locator(".nbpar").evaluate(
            "e => [getComputedStyle(e).color, getComputedStyle(e).backgroundColor]"
        )

    if app == "lab":
        light = colours()
        command(page, "apputils:change-theme", theme="JupyterLab Dark")
        wait_until(lambda: all(a != b for a, b in zip(light, colours(), strict=True)))

    (server.folder / app).touch()
    assert "2 items in" in page.locator(".nbpar-summary").inner_text()
    page.locator(".nbpar").wait_for(state="detached")
    command(page, "docmanager:save")
    path = server.folder / f"{app}.ipynb"
    wait_until(lambda: "peak memory" in path.read_text("utf-8"))
    assert WIDGET not in path.read_text("utf-8")
    assert all(url.startswith(("http://127.0.0.1:", "blob:", "data:")) for url in requests)
    page.close()

    from nbconvert import HTMLExporter

    assert "2 items in" in HTMLExporter().from_notebook_node(nbformat.read(path, 4))[0]

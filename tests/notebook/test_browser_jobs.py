"""These tests watch jobs and reports in JupyterLab, on ipykernel 6 and 7."""

import os
import re
import textwrap
from pathlib import Path

import pytest
from support.browser import Lab, Server, command
from support.dashboard import WAIT
from support.kernel import wait_until

pytestmark = [pytest.mark.browser, pytest.mark.full, pytest.mark.timeout(240)]

MARKUP = "<img src=x onerror=document.title='markup'> $a$ and $b$"
SETUP = f"""%load_ext nbpar
import ipykernel, nbpar, os, time
from IPython.display import HTML, display
def work(name):
    {WAIT}  # <b>bold</b>
    print("printed", name); display(HTML("<i>shown</i>"))
    return 1 / len(name)
ipykernel.version_info[0]"""


@pytest.fixture(scope="module", params=[6, 7], ids="ipykernel {}".format)
def lab(request, chromium, tmp_path_factory):
    older = ["ipykernel==6.29.5", "nest-asyncio"] if request.param == 6 else []
    server = Server(tmp_path_factory.mktemp("jupyter"), packages=older)
    try:
        page = chromium.new_page(viewport={"width": 1300, "height": 1000})
        page.set_default_timeout(60_000)
        lab = Lab(server, page, "jobs.ipynb")
        assert lab.run(SETUP)[-1] == str(request.param)
        lab.on_notebook("panel.model.sharedModel.insertCell(1, {cell_type: 'code'});")
        yield lab
        page.close()
    finally:
        server.close()


def start(lab, number, code):
    """Fill one of the two cells and start it, and return its output area."""
    lab.on_notebook(
        f"""const cell = panel.content.widgets[{number}].model;
        cell.clearExecution(); cell.sharedModel.setSource(x);
        panel.content.activeCellIndex = {number};""",
        textwrap.dedent(code).strip(),
    )
    command(lab.page, "notebook:run-cell")
    return lab.page.locator(".jp-CodeCell").nth(number).locator(".jp-OutputArea")


def start_job_and_busy_cell(lab, items):
    for name in ("go", "free"):
        (lab.path.parent / name).unlink(missing_ok=True)
    own = start(lab, 0, f"job = nbpar.map(work, {items!r}, workers=2, background=True)")
    own.locator(".nbpar-button", has_text="Cancel").wait_for()
    other = start(lab, 1, "print('busy')\n" + WAIT.replace("go", "free"))
    other.get_by_text("busy").wait_for()
    return own, other


def free(lab):
    (lab.path.parent / "free").touch()
    lab.page.locator(".jp-InputPrompt").nth(1).filter(has_text=re.compile(r"\[\d+\]")).wait_for()


def in_both_themes(lab, element, name):
    """Check that the text's colour follows the theme. NBPAR_SCREENSHOTS names a folder for pictures."""
    seen = set()
    for theme in ("Dark", "Light"):
        command(lab.page, "apputils:change-theme", theme=f"JupyterLab {theme}")
        lab.page.locator(f"body[data-jp-theme-name='JupyterLab {theme}']").wait_for(
            state="attached"
        )
        lab.page.locator("#jupyterlab-splash").wait_for(state="detached")
        seen.add(element.evaluate("e => getComputedStyle(e).color"))
        if folder := os.environ.get("NBPAR_SCREENSHOTS"):
            element.screenshot(path=Path(folder) / f"{name}-{theme}.png")
    assert len(seen) == 2


def test_a_job_stays_live_under_its_cell_while_another_runs(lab):
    own, other = start_job_and_busy_cell(lab, [MARKUP, ""])
    line = own.locator("td.nbpar-line", has_text="line 5, in work").first
    assert line.inner_text().endswith("# <b>bold</b>")
    assert "<img src=x" in " ".join(own.locator("td.nbpar-item").all_text_contents())
    assert own.locator(".nbpar :is(img, b)").count() == 0
    status, seen = own.locator(".nbpar-status"), set()
    wait_until(lambda: seen.add(status.inner_text()) or len(seen) > 2)
    in_both_themes(lab, own.locator(".nbpar"), "job")
    (lab.path.parent / "go").touch()
    own.get_by_text("Raised on item 1").wait_for()
    assert all(text in own.inner_text() for text in ("printed <img", "shown", "ZeroDivisionError"))
    assert "stopped after" in own.locator(".nbpar-summary").inner_text()
    assert other.inner_text().split() == ["busy"]
    in_both_themes(lab, own.locator(".nbpar-summary"), "failed")
    free(lab)
    assert "ZeroDivisionError" in [output.get("ename") for output in lab.save().cells[0].outputs]


def test_the_button_cancels_a_job_while_another_cell_runs(lab):
    own, _ = start_job_and_busy_cell(lab, ["a", "b"])
    own.locator(".nbpar-button").click()
    own.locator(".nbpar-summary", has_text="stopped after").wait_for()
    free(lab)
    start(lab, 1, "job").get_by_text("cancelled").wait_for()


def test_a_report_survives_saving_export_and_an_untrusted_page(lab):
    from nbconvert import HTMLExporter

    items = ["a", "b", MARKUP, *"cdefgh"]
    call = (
        f"nbpar.map(lambda name: time.sleep(len(name) / 50), {items!r}, workers=2, profile=True);"
    )
    start(lab, 0, call)
    report = start(lab, 1, "%nbpar report").locator(".nbpar-report")
    assert "$a$ and $b$" in report.inner_text()
    assert report.locator("img").count() == 0
    in_both_themes(lab, report, "report")
    exported = HTMLExporter().from_notebook_node(lab.save())[0]
    assert exported.count('class="nbpar-lane"') == 2

    lab.on_notebook("panel.content.widgets[1].model.trusted = false;")
    boxes = report.locator(".nbpar-lane [title=computing]")
    widest = "boxes => Math.max(...boxes.map(box => box.offsetWidth * box.offsetHeight))"
    assert boxes.evaluate_all(widest) > 1000
    assert (
        boxes.first.evaluate("box => getComputedStyle(box).backgroundColor") == "rgb(47, 128, 208)"
    )

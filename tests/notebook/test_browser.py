"""These tests watch the widget in JupyterLab and Notebook 7. With CI set, they need a browser."""

import re

import nbformat
import psutil
import pytest
from support import marks
from support.browser import WIDGET, Lab, Server, command
from support.dashboard import WAIT
from support.kernel import wait_until

pytestmark = [pytest.mark.browser, pytest.mark.full, pytest.mark.timeout(240)]

CELLS = [
    "%load_ext nbpar\nimport nbpar, os, time\nprint(nbpar.__file__)",
    """def grow(item):
    kept = []
    while len(kept) < 300 and not os.path.exists(STOP):
        kept.append((b"x" * (1 << 20), open(os.devnull))); time.sleep(0.1)
nbpar.map(grow, ["<img src=x onerror=document.title='markup'>", "b"], workers=2)""",
]


@pytest.fixture(scope="module")
def server(chromium, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("jupyter"))
    yield server
    server.close()


@pytest.mark.parametrize("app", ["lab", "notebook"])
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


SETUP = f"""%load_ext nbpar
import logging, nbpar, os, time
from IPython.display import clear_output
def wait(item=None):
    {WAIT}"""
DATE = r"snapshot (was )?taken \d{4}-\d\d-\d\d \d\d:\d\d:\d\d"


@pytest.fixture(scope="module")
def shared_lab(chromium, server):
    page = chromium.new_page(viewport={"width": 1400, "height": 900})
    page.set_default_timeout(60_000)
    yield Lab(server, page, "shared.ipynb")
    page.close()


@pytest.fixture
def lab(shared_lab):
    """Return the page that the tests share, with a kernel in which `wait` waits for `finish`."""
    shared_lab.run(SETUP)
    yield shared_lab
    (shared_lab.path.parent / "go").touch()
    shared_lab.wait_for_kernel()


def shown(lab, selector, text=None):
    """Wait until an element is visible, and return it."""
    element = lab.page.locator(selector, has_text=text and re.compile(text)).first
    element.wait_for()
    return element


@marks.needs("tqdm")
def test_nested_bars_are_live_and_leave_only_the_outer_one(lab):
    lab.start("""
        %%nbpar -n 2
        from tqdm.auto import tqdm
        for epoch in tqdm(range(2), desc="epoch", mininterval=0):
            for batch in tqdm(range(100), desc="batch", leave=False, mininterval=0, miniters=1):
                if (epoch, batch) == (1, 25): wait()
            print("loss", epoch + 0 * rank)
        """)
    for rank in (0, 1):
        shown(lab, ".nbpar-bar", rf"\[rank {rank}\] batch: +25%")
    bars = lab.page.locator(".nbpar-bar [role=progressbar]")
    assert bars.evaluate_all("bars => bars.map(bar => bar.ariaValueNow)") == ["50", "25"] * 2
    assert lab.page.locator(".nbpar td.nbpar-name").all_inner_texts() == ["rank 0", "rank 1"]
    *printed, summary = sorted(line.partition("|")[0] for line in lab.finish())
    expected = ("epoch: 100%", "loss 0", "loss 1")
    assert printed == [f"[rank {rank}] {text}" for rank in (0, 1) for text in expected]
    assert summary.startswith("nbpar: 2 ranks in")


def test_a_paused_imap_folds_when_its_cell_ends(lab):
    lab.start("results = nbpar.imap(wait, range(100), workers=1)\nnext(results)")
    shown(lab, ".nbpar")
    [line] = lab.finish()
    assert line.startswith("nbpar: paused after")
    assert lab.run("next(results); results.close()") == []


@pytest.mark.parametrize(
    "body",
    [
        "clear_output(); print('frame', i)",
        "clear_output(wait=True); print('frame', i)",
        "print('frame', i); clear_output(wait=True)",
    ],
)
def test_the_widget_comes_back_after_clear_output(lab, body):
    lab.start(f"""
        for i in nbpar.imap(lambda i: (wait() if i == 2 else time.sleep(1.2 * (i == 0))) or i, range(3), workers=1):
            {body}
        """)
    shown(lab, ".jp-OutputArea-output", "frame 1")
    shown(lab, ".nbpar td.nbpar-item", "item 2")
    assert "frame 1" in lab.lines()
    frame, summary = sorted(lab.finish())
    assert (frame, summary[:17]) == ("frame 2", "nbpar: 3 items in")


def test_a_worker_updates_its_display(lab):
    lab.start("""
        %%nbpar -n 1 -q
        handle = display("start", display_id=True)
        for step in range(100): handle.update(step)
        wait(); handle.update("end")
        """)
    shown(lab, ".jp-OutputArea-output", r"^99\s*$")
    assert lab.finish() == ["[rank 0]", "'end'"]


def test_the_end_of_a_long_item_is_readable_in_a_narrow_window(lab):
    lab.start("nbpar.map(wait, ['/data/' + 'a long folder/' * 9 + 'scan_007.tif'], workers=1);")
    item = shown(lab, ".nbpar td.nbpar-item", r"scan_007\.tif")
    # This returns whether the file's name is inside the cell, and the cell inside the widget.
    is_in_sight = """cell => {
        const text = cell.querySelector("bdi").firstChild, range = new Range();
        range.setStart(text, text.data.indexOf("scan_007")); range.setEnd(text, text.length);
        const boxes = [range, cell.querySelector(".nbpar-value"), cell.closest(".nbpar")]
            .map(part => part.getBoundingClientRect());
        const table = cell.closest(".nbpar-scroll");
        return table.scrollWidth <= table.clientWidth && boxes[2].right <= innerWidth
            && boxes.slice(1).every((box, at) => box.left <= boxes[at].left && boxes[at].right <= box.right + 1);
    }"""
    assert lab.page.locator(".jp-FileBrowser").first.is_visible()
    for width in (1024, 800, 600, 1400):
        lab.page.set_viewport_size({"width": width, "height": 900})
        lab.page.evaluate(
            "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
        )
        shown(lab, ".nbpar")
        wait_until(lambda: item.evaluate(is_in_sight))
    assert lab.page.locator(".nbpar th.nbpar-gpu").is_hidden()


def test_the_runs_of_a_cell_share_a_line_that_counts_failures(lab):
    [line] = lab.run("""
        for seconds in [0.7] + [0.01] * 9:
            nbpar.map(lambda i: time.sleep(seconds) or 1 / i, [0, 1], workers=1, errors="collect")
        """)
    assert re.match(r"nbpar: 10 runs, 20 items in [\d.]+ s, 10 failed · 1 worker \d+% busy", line)
    shown(lab, ".nbpar-summary")


def test_a_worker_has_one_name_which_stays_out_of_log_files(lab):
    lab.start("""
        log = logging.getLogger("names")
        log.handlers = [logging.FileHandler("names.log"), logging.StreamHandler()]
        nbpar.map(lambda i: print("printed") or log.warning("logged") or wait(), [0], workers=1);
        """)
    assert shown(lab, ".nbpar td.nbpar-name").inner_text() == "worker 0"
    assert sorted(lab.finish())[:2] == ["[worker 0] logged", "[worker 0] printed"]
    assert (lab.path.parent / "names.log").read_text() == "logged\n"


def test_a_notebook_that_is_saved_and_reloaded_in_a_run_shows_no_error(lab):
    from nbconvert import HTMLExporter

    lab.start("nbpar.map(wait, [0], workers=1);")
    shown(lab, ".nbpar-status", r"worker, ([4-9]|\d\d+)\b")  # A short run's model is not kept.
    saved = lab.save()
    assert WIDGET not in str(saved)
    assert re.search(DATE, HTMLExporter().from_notebook_node(saved)[0])
    lab.page.reload()
    shown(lab, ".jp-OutputArea", DATE)
    (lab.path.parent / "go").touch()
    shown(lab, ".nbpar-last-line", "1 item in")
    assert len(lab.lines()) == 1


def test_gpu_memory_gets_a_column_when_there_is_any(lab):
    lab.start("""
        import dataclasses, unittest.mock
        from nbpar.runtime.monitor.monitor import MONITOR
        def with_gpu(real=MONITOR.stats, **options):
            stats = real(**options)
            processes = [dataclasses.replace(p, gpu_memory=3 << 30) for p in stats.processes]
            return dataclasses.replace(stats, processes=processes)
        with unittest.mock.patch.object(MONITOR, "stats", with_gpu):
            nbpar.map(wait, [0], workers=1)
        """)
    shown(lab, ".nbpar td.nbpar-gpu", r"3\.0 GiB")
    shown(lab, ".nbpar th.nbpar-gpu", "GPU memory")


def test_the_widget_also_renders_as_an_ordinary_output(lab):
    lab.start("__vsc_ipynb_file__ = ''\nnbpar.map(wait, [0], workers=1)\ndel __vsc_ipynb_file__")
    shown(lab, ".nbpar td.nbpar-name", "worker 0")
    assert lab.page.locator("[class^=nbpar-anchor]").count() == 0
    assert lab.page.locator("pre[class^=nbpar-text]").is_hidden()
    [line] = lab.finish()
    assert line.startswith("nbpar: 1 item in")


@pytest.mark.parametrize("cell", ["%nbpar top", "nbpar.map(wait, [0], workers=1);"])
def test_the_widget_says_that_it_has_ended_with_its_kernel(lab, cell):
    [pid] = lab.run("print(os.getpid())")
    lab.start(cell)
    shown(lab, ".nbpar")
    assert WIDGET not in str(lab.save())
    if cell == "%nbpar top":
        lab.on_notebook("await panel.sessionContext.restartKernel();")
    else:  # A restart would first interrupt the run, which would then fold as usual.
        psutil.Process(int(pid)).kill()
        lab.page.locator(".jp-Dialog button.jp-mod-accept").click()
    shown(lab, ".nbpar-notice", f"has ended, because its kernel.*{DATE}")

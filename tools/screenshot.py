"""This script takes the README's screenshot of the widget in a real JupyterLab."""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.browser import Server, chromium, command

PICTURE = Path(__file__).resolve().parents[1] / "docs/widget.png"
SETUP = """%load_ext nbpar
import time, nbpar, numpy as np
scans = np.ones((256, 512, 512), "f8")
labels = {f"scans/{i:03}.tif": i for i in range(256)}
cache = []
def measure(path):
    time.sleep(0.15)
    cache.append(np.fft.fft2(scans[labels[path]]))
    return scans.max()"""
CELL = 'features = nbpar.map(measure, list(labels), workers=4, max_memory="1500MB")'

with tempfile.TemporaryDirectory() as folder, chromium() as browser:
    server = Server(Path(folder))
    try:
        page = browser.new_page(viewport={"width": 1330, "height": 1100}, device_scale_factor=1.5)
        page.set_default_timeout(120_000)
        server.open(page, "lab", "demo.ipynb", [SETUP, CELL])
        command(page, "notebook:run-all-cells")
        page.locator(".nbpar-sent summary").click()
        page.locator(".nbpar-warnings div").wait_for()
        page.mouse.move(0, 0)
        page.wait_for_timeout(1500)
        page.locator(".jp-CodeCell").nth(1).screenshot(path=PICTURE)
    finally:
        server.close()

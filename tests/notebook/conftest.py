"""This fixture gives the tests of the visible parts a browser. With CI set, they need one."""

import os

import pytest
from support import browser


@pytest.fixture(scope="module")
def chromium():
    if not browser.find_chromium():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on PATH")
    with browser.chromium() as launched:
        yield launched

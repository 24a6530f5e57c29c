"""Launching Debian's Chromium through Playwright."""

import os
import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def launch_browser():
    """Yield a headless browser. Without Chromium or Playwright the test is skipped, and in CI it fails."""
    if not (executable_path := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("install chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path)

"""Launch the Chromium found on PATH."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.programs import find_program


@contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_program("chromium"), args=["--disable-gpu"])

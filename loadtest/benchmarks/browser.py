"""Headless Chromium from the PATH, for the console's benchmark and its tests."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager

from playwright.sync_api import Browser, sync_playwright


@contextmanager
def chromium() -> Iterator[Browser]:
    if (path := shutil.which("chromium")) is None:
        raise FileNotFoundError("chromium is not on the PATH. On Debian, run .ci/install-chromium.")
    flags = ["--disable-gpu", "--disable-quic"]
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=path, args=flags)) as browser,
    ):
        yield browser

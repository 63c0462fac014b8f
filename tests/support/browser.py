"""Real Chromium, driven by Playwright."""

import os
import shutil
import subprocess
from contextlib import contextmanager

from filelock import FileLock
from playwright.sync_api import sync_playwright

from tests.support.tools import CACHE, unavailable

_APT = ["apt-get", "--quiet", "--yes", "-o", "DPkg::Lock::Timeout=300"]


def _installed():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def chromium_path():
    """The Chromium on PATH. As root on Debian it is installed where it is missing."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "chromium.lock"):
        if not _installed() and os.geteuid() == 0 and shutil.which("apt-get"):
            env = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
            for words in (["update"], ["install", "--no-install-recommends", "chromium", "fonts-dejavu-core"]):
                subprocess.run([*_APT, *words], env=env, stdin=subprocess.DEVNULL, check=False)
    return _installed() or unavailable("Chromium is not on PATH; install the package `chromium`")


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        # No name resolves, so that the browser itself can't call home either.
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=chromium_path(), args=flags, timeout=300_000)
        try:
            yield browser
        finally:
            browser.close()

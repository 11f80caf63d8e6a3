"""Headless Chromium, with nothing that reaches for a network."""

import os
import shutil

from selenium import webdriver

from tests.tools import require

OFFLINE = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --window-size=1400,900"""


def chromium(folder, *flags):
    require(program="chromium", install="sudo apt-get install chromium")
    require(program="chromedriver", install="sudo apt-get install chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    for flag in (*OFFLINE.split(), *as_root, f"--user-data-dir={folder / 'profile'}", *flags):
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))

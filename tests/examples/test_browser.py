"""The page that finds speech, in headless Chromium."""

import re
import threading

import numpy as np
import pytest
import torch
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

import rushlight
from examples.browser import serve
from examples.voice_activity import detect
from tests.browser import chromium

MICROPHONE = [
    "--use-fake-ui-for-media-stream",
    "--use-fake-device-for-media-stream",
    f"--use-file-for-fake-audio-capture={detect.SAMPLE}",
]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    serve.build_site(folder)
    with serve.server_for(folder, 0) as server, chromium(folder, *MICROPHONE) as browser:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser.get(f"http://127.0.0.1:{server.server_port}/")
        yield browser
        server.shutdown()


def segments_once(page, status):
    def read(page):
        text = page.find_element(By.TAG_NAME, "body").text
        return status in text and re.findall(r"from (\S+) s to (\S+) s", text)

    return np.array(WebDriverWait(page, 60).until(read), float)


def test_a_file_gives_the_speech_that_python_finds(page):
    model = rushlight.compile(detect.Detector(), torch.zeros(1, detect.CHUNK))
    expected = detect.segments(np.concatenate(model.run(list(detect.read_chunks(detect.SAMPLE)))))
    page.find_element(By.ID, "file").send_keys(str(detect.SAMPLE))
    np.testing.assert_allclose(segments_once(page, "of sound took"), expected, atol=0.04)
    assert not page.get_log("browser")


def test_the_microphone_goes_through_an_audio_worklet(page):
    page.find_element(By.ID, "microphone").click()
    assert len(segments_once(page, "Listening"))
    page.find_element(By.ID, "microphone").click()
    assert page.find_element(By.ID, "status").text == "Stopped."
    assert not page.get_log("browser")


def test_a_file_that_is_not_sound_gets_a_message(page):
    page.find_element(By.ID, "file").send_keys(__file__)
    status = page.find_element(By.ID, "status")
    assert WebDriverWait(page, 60).until(lambda _: "did not work" in status.text)

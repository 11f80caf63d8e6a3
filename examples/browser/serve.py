"""Compiles Silero VAD to WebAssembly, and serves a page that finds speech with it.

    python -m examples.browser.serve [--port 8000] [FOLDER]

The folder is the whole site, so any static host can serve it too.
"""

import argparse
import shutil
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch

import rushlight
from examples.voice_activity.detect import SAMPLE, Detector
from examples.voice_activity.silero import CHUNK

HERE = Path(__file__).parent


def build_site(folder: Path) -> None:
    model = rushlight.compile(Detector(), torch.zeros(1, CHUNK), target="wasm", name="vad")
    model.save(folder / "vad")
    for file in (HERE / "index.html", *HERE.glob("*.mjs"), SAMPLE):
        shutil.copy(file, folder)


def server_for(folder: Path, port: int) -> ThreadingHTTPServer:
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    return ThreadingHTTPServer(("127.0.0.1", port), handler)


def main() -> None:
    parser = argparse.ArgumentParser(description="Serves a page that finds speech.")
    parser.add_argument("folder", nargs="?", type=Path, default=Path("build/site"))
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    build_site(options.folder)
    with server_for(options.folder, options.port) as server:
        print(f"Open http://localhost:{server.server_port}/", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()

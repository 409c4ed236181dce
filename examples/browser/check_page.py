"""Checks the built page, whose folder is the argument, in headless Chromium with WebGPU and without."""

import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

CHROMIUM = """exec chromium --headless --no-first-run --disable-background-networking --no-proxy-server \
    --disable-component-update --remote-debugging-pipe "$@" 3<&0 4>&1 >/dev/null 2>&1"""
SOFTWARE_ADAPTER = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
# Each browser's flags, a script that runs before the page's, and the device that the page should name.
BROWSERS = {
    "an adapter": (SOFTWARE_ADAPTER, "", "WebGPU"),
    "no adapter": (["--disable-gpu"], "", "CPU (wasm)"),
    "no navigator.gpu": (SOFTWARE_ADAPTER, "delete Navigator.prototype.gpu", "CPU (wasm)"),
}
SPOIL_SHADERS = """const create = GPUDevice.prototype.createShaderModule;
    GPUDevice.prototype.createShaderModule = function () { return create.call(this, { code: "spoilt" }) }"""
PATIENCE_SECONDS = 300
ROUNDS = "import('./main.js').then(page => page.rounds)"
# The axes are grey, and the curve is blue.
CURVE_PIXELS = """curve.getContext('2d').getImageData(0, 0, curve.width, curve.height).data
    .filter((red, i, all) => i % 4 == 0 && all[i + 2] > red + 100).length"""


class Tab:
    """Speaks the DevTools protocol over Chromium's pipe."""

    def __init__(self, chromium: subprocess.Popen[str]) -> None:
        assert chromium.stdin and chromium.stdout
        self.requests, self.replies = chromium.stdin, chromium.stdout
        self.session: dict[str, str] = {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)

    def call(self, method: str, **parameters: object) -> dict[str, Any]:
        self.requests.write(json.dumps({"id": 1, "method": method, "params": parameters} | self.session))
        self.requests.write("\0")
        self.requests.flush()
        while True:
            reply = json.loads("".join(iter(self.read_character, "\0")))
            if "id" in reply:
                assert "result" in reply, reply
                return dict(reply["result"])

    def read_character(self) -> str:
        return self.replies.read(1) or sys.exit("Chromium has ended")

    def evaluate(self, script: str) -> Any:  # noqa: ANN401
        reply = self.call("Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def text(self, element: str) -> str:
        return str(self.evaluate(f"document.getElementById('{element}')?.textContent ?? ''"))

    def wait_for(self, condition: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self.evaluate(condition):
            has_stopped = self.evaluate("window.restart?.disabled") and not self.evaluate(condition)
            assert not has_stopped and time.monotonic() < deadline, f"{condition}: {self.text('error')}"
            time.sleep(0.1)


@contextmanager
def opened(url: str, flags: list[str], prelude: str) -> Iterator[Tab]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = ["sh", "-c", CHROMIUM, "sh", f"--user-data-dir={profile}", *flags]
        command += ["--no-sandbox"] if os.getuid() == 0 else []
        # Chromium ends when its pipe closes.
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as chromium:
            tab = Tab(chromium)
            tab.call("Page.enable")
            tab.call("Page.addScriptToEvaluateOnNewDocument", source=prelude)
            tab.call("Page.navigate", url=url)
            yield tab


def check(tab: Tab, device: str) -> list[float]:
    """Uses the page, and gives the losses of its first rounds."""
    tab.wait_for("window.step?.textContent >= 20")
    assert tab.text("device") == device, tab.text("device")
    assert tab.text("error") == "", tab.text("error")
    losses = [own["loss"] for own in tab.evaluate(ROUNDS)[:3]]
    assert losses[0] > 1, losses

    tab.evaluate("mislabel.click()")
    tab.wait_for("error.textContent.includes('7 is out of range 0..3')")
    tab.wait_for(f"step.textContent >= {min(max(int(tab.text('step')) + 50, 200), 1000)}")
    assert float(tab.text("loss")) < 0.1, tab.text("loss")
    assert tab.evaluate(CURVE_PIXELS) > 500
    print(*(f"{element} {tab.text(element)}" for element in ["device", "step", "loss", "speed"]), sep=", ")

    tab.evaluate("restart.click()")
    tab.wait_for(f"{ROUNDS}.then(rounds => rounds.length > 1 && rounds[0].loss != {losses[0]})")
    assert tab.text("error") == "", tab.text("error")
    return losses


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass


def serve(folder: str) -> str:
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=folder))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/"


def main() -> None:
    url, first_losses = serve(sys.argv[1]), []
    for name, (flags, prelude, device) in BROWSERS.items():
        print(f"With {name}: ", end="", flush=True)
        with opened(url, flags, prelude) as tab:
            first_losses.append(check(tab, device))
    for losses in zip(*first_losses, strict=True):
        assert math.isclose(min(losses), max(losses), rel_tol=1e-4), first_losses
    print("The first losses agree:", *first_losses, sep="\n  ")

    # A browser reports a refused shader late, and reads zeros from what it should have written.
    with opened(url, SOFTWARE_ADAPTER, SPOIL_SHADERS) as tab:
        tab.wait_for("window.restart?.disabled || window.step?.textContent > 0")
        assert "spoilt" in tab.text("error") and tab.text("loss") == "…", tab.text("error")


if __name__ == "__main__":
    main()

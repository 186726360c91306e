"""Driving headless Chromium through its DevTools protocol, over a pipe."""

import atexit
import contextlib
import functools
import http.server
import itertools
import json
import os
import select
import shutil
import signal
import subprocess
import tempfile
import threading
from pathlib import Path

_PATIENCE_SECONDS = 90
_FLAGS = (
    "--headless",
    "--remote-debugging-pipe",
    # WebGPU on the CPU.
    "--enable-unsafe-webgpu",
    "--use-webgpu-adapter=swiftshader",
    "--disable-gpu-watchdog",
    # Nothing is to leave this machine.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-extensions",
    "--disable-quic",
    "--disable-sync",
    "--password-store=basic",
    # Containers have a tiny /dev/shm.
    "--disable-dev-shm-usage",
)


class BrowserError(RuntimeError):
    """Chromium is missing or has failed."""


class ScriptError(Exception):
    """JavaScript threw. The message starts with the name of its error class."""


def executable():
    chosen = os.environ.get("FOURFOLD_TEST_CHROMIUM")
    for name in [chosen] if chosen else ["chromium", "google-chrome", "chromium-browser"]:
        if path := shutil.which(name):
            return path
    raise BrowserError("Chromium is missing: put it on PATH, or name it in FOURFOLD_TEST_CHROMIUM")


class _Browser:
    def __init__(self):
        command = [executable(), *_FLAGS]
        self._profile = tempfile.TemporaryDirectory(prefix="fourfold-chromium-", ignore_cleanup_errors=True)
        self._log = Path(self._profile.name, "stderr.txt")
        command.append(f"--user-data-dir={self._profile.name}")
        if os.geteuid() == 0:
            command.append("--no-sandbox")
        with self._log.open("wb") as log:
            # Chromium reads commands from descriptor 3, answers on 4, and exits when they close.
            self._process = subprocess.Popen(
                ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                process_group=0,
            )
        self._lock, self._numbers, self._unread = threading.Lock(), itertools.count(1), bytearray()
        atexit.register(self._close)

    def _close(self):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._process.stdin.close()
            self._process.wait(10)
        self._process.kill()
        self._profile.cleanup()

    def _receive(self):
        pipe, searched = self._process.stdout.fileno(), 0
        while (end := self._unread.find(0, searched)) < 0:
            searched = len(self._unread)
            if not select.select([pipe], [], [], _PATIENCE_SECONDS)[0] or not (more := os.read(pipe, 2**20)):
                # It would keep a core busy, and each later test would wait for it in vain.
                os.killpg(self._process.pid, signal.SIGKILL)
                _browser.cache_clear()
                raise BrowserError(f"Chromium does not answer:\n{self._log.read_text()[-2000:]}")
            self._unread += more
        message = json.loads(self._unread[:end])
        del self._unread[: end + 1]
        return message

    def send(self, method, session=None, until=None, **parameters):
        """A command's result, once the event `until` has come too."""
        with self._lock:
            command = {"id": next(self._numbers), "method": method, "params": parameters}
            command |= {"sessionId": session} if session else {}
            self._process.stdin.write(json.dumps(command).encode() + b"\0")
            self._process.stdin.flush()
            answer = None
            while answer is None or until:
                message = self._receive()
                if message.get("id") == command["id"]:
                    if "error" in message:
                        raise BrowserError(f"{method}: {message['error']}")
                    answer = message["result"]
                elif (message.get("sessionId"), message.get("method")) == (session, until):
                    until = None
            return answer


_browser = functools.cache(_Browser)


class _Files(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *message):
        """Keep quiet."""


class Page:
    """A tab on a folder, served from loopback because WebGPU needs a secure origin."""

    def __init__(self, folder, file=""):
        browser = _browser()
        handler = functools.partial(_Files, directory=folder)
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
        threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True).start()
        self._tab = browser.send("Target.createTarget", url="about:blank")["targetId"]
        session = browser.send("Target.attachToTarget", targetId=self._tab, flatten=True)["sessionId"]
        self._send = functools.partial(browser.send, session=session)
        self._send("Page.enable")
        url = f"http://127.0.0.1:{self._server.server_port}/{file}"
        self._send("Page.navigate", until="Page.loadEventFired", url=url)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        _browser().send("Target.closeTarget", targetId=self._tab)
        self._server.shutdown()
        self._server.server_close()

    def call(self, function, *arguments):
        """What a JavaScript function, which may be async, returns. Arguments and result go as JSON."""
        expression = f"({function})(...{json.dumps(arguments)})"
        answer = self._send("Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True)
        if "exceptionDetails" in answer:
            raise ScriptError(answer["exceptionDetails"]["exception"].get("description"))
        return answer["result"].get("value")

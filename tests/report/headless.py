"""Chromium, driven over the pipes of its DevTools protocol. It needs no driver and no port."""

import contextlib
import itertools
import json
import os
import select
import shutil
import signal
import subprocess

EXECUTABLE = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
_FLAGS = [
    *"--headless --disable-gpu --disable-quic --no-first-run --disable-sync".split(),
    *"--disable-background-networking --disable-component-update".split(),
    *"--disable-dev-shm-usage --remote-debugging-pipe".split(),
    "--host-resolver-rules=MAP * ~NOTFOUND",
    *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
]
_PATIENCE = 120  # seconds, so that a stuck browser fails the test


class Browser:
    def __init__(self, profile):
        on_its_pipes = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh"]
        self._process = subprocess.Popen(
            [*on_its_pipes, EXECUTABLE, *_FLAGS, f"--user-data-dir={profile}", "about:blank"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self.events, self._unread, self._ids, self._tab = [], b"", itertools.count(1), {}

    def __enter__(self):
        target = self.send("Target.createTarget", url="about:blank")
        self._tab = self.send("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Log", "Network"):
            self.send(f"{domain}.enable")
        return self

    def __exit__(self, *error):
        with self._process, contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], _PATIENCE)[0], "Chromium is stuck"
            more = self._process.stdout.read(1 << 20)
            assert more, "Chromium has ended"
            self._unread += more
        text, _, self._unread = self._unread.partition(b"\0")
        self.events.append(message := json.loads(text))
        return message

    def send(self, method, **params):
        request = {"id": next(self._ids), "method": method, "params": params, **self._tab}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (reply := self._receive()).get("id") != request["id"]:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def open(self, path, width=1280, height=800, scheme="light", obeys_policy=True):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.send("Emulation.setDeviceMetricsOverride", **size)
        colours = {"name": "prefers-color-scheme", "value": scheme}
        self.send("Emulation.setEmulatedMedia", features=[colours])
        self.send("Page.setBypassCSP", enabled=not obeys_policy)
        self.events.clear()
        self.send("Page.navigate", url=path.as_uri())
        while not self.seen("Page.loadEventFired"):
            self._receive()

    def evaluate(self, expression):
        reply = self.send("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def each(self, selector, expression="e.textContent"):
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.map(e => {expression})")

    def press_enter_on(self, selector):
        self.evaluate(f"document.querySelector({json.dumps(selector)}).focus()")
        for kind in ("keyDown", "keyUp"):
            key = {"key": "Enter", "text": "\r", "windowsVirtualKeyCode": 13}
            self.send("Input.dispatchKeyEvent", type=kind, **key)

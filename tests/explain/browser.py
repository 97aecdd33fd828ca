"""Headless Chromium, driven through its DevTools protocol on a pair of pipes."""

import json
import shutil
import subprocess
from contextlib import contextmanager

CHROMIUM = shutil.which("chromium")
_FLAGS = """--headless --remote-debugging-pipe --no-sandbox --disable-gpu --disable-dev-shm-usage
    --disable-background-networking --disable-component-update --no-first-run"""


class Browser:
    def __init__(self, process):
        self._process, self._unread, self._session, self.events = process, b"", {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def _receive(self):
        while b"\0" not in self._unread:
            chunk = self._process.stdout.read1()
            assert chunk, "Chromium has ended"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def call(self, method, **params):
        request = {"id": 1, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while "id" not in (message := self._receive()):
            self.events.append(message)
        return message["result"]

    def open(self, path, scheme="light", width=1280):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **screen)
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.seen("Page.loadEventFired"):
            self.events.append(self._receive())

    def seen(self, *methods):
        return [event["params"] for event in self.events if event["method"] in methods]

    def evaluate(self, code):
        """The value of some JavaScript, once the events that it caused have been handled."""
        drawn = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
        reply = self.call("Runtime.evaluate", expression=f"{{ {code} }}", returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        self.call("Runtime.evaluate", expression=drawn, awaitPromise=True)
        return reply["result"].get("value")


@contextmanager
def browser(profile):
    on_pipes = 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1 </dev/null'
    command = ["sh", "-c", on_pipes, "sh", CHROMIUM, *_FLAGS.split(), f"--user-data-dir={profile}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()

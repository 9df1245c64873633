"""Drives headless Chromium through its debugging pipe. No host name resolves in it."""

import json
import os
import select
import subprocess

PATIENCE_SECONDS = 120


class Browser:
    def __init__(self, program, profile):
        options = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"]
        options += ["--no-first-run", "--disable-background-networking", "--no-proxy-server"]
        options += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={profile}"]
        # Chromium reads commands from descriptor 3 and answers on 4.
        redirected = [
            "sh",
            "-c",
            'exec "$@" --remote-debugging-pipe 3<&0 4>&1 >/dev/null 2>&1',
            "sh",
        ]
        self.process = subprocess.Popen(
            [*redirected, program, *options, "about:blank"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self.unread, self.events, self.session, self.count = b"", [], {}, 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # Chromium leaves when its pipe closes.
        self.process.stdin.close()
        try:
            self.process.wait(PATIENCE_SECONDS)
        finally:
            self.process.kill()

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], PATIENCE_SECONDS)[0], (
                "Chromium is silent"
            )
            more = os.read(self.process.stdout.fileno(), 1 << 20)
            assert more, "Chromium has ended"
            self.unread += more
        message, self.unread = self.unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **parameters):
        self.count += 1
        message = {"id": self.count, "method": method, "params": parameters, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        while (answer := self.receive()).get("id") != self.count:
            pass
        assert "result" in answer, answer
        return answer["result"]

    def heard(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def open(self, path, width=1200, height=900):
        self.session = {}
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self.session = self.call("Target.attachToTarget", targetId=target, flatten=True)
        for domain in ["Page", "Runtime", "Log", "Network"]:
            self.call(f"{domain}.enable")
        self.call(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=False,
        )
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.heard("Page.loadEventFired"):
            self.receive()

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def point(self, selector, across=0.5):
        """Moves the mouse to this share of an element's width."""
        x, y = self.evaluate(f"""{{
            const element = document.querySelector({json.dumps(selector)});
            element.scrollIntoView({{block: "center"}});
            const box = element.getBoundingClientRect();
            [box.left + {across} * box.width, box.top + box.height / 2]
        }}""")
        self.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)
        return x, y

    def click(self, selector, across=0.5):
        x, y = self.point(selector, across)
        for kind in ["mousePressed", "mouseReleased"]:
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def problems(self):
        """Everything in the console, and every request but for the page and its empty icon."""
        console = ["Log.entryAdded", "Runtime.consoleAPICalled", "Runtime.exceptionThrown"]
        requests = [event["request"]["url"] for event in self.heard("Network.requestWillBeSent")]
        return [entry for method in console for entry in self.heard(method)] + [
            url for url in requests[1:] if url != "data:,"
        ]

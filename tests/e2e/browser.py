"""Headless Chromium, driven by its DevTools protocol over a pipe."""

import base64
import json
import os
import select
import subprocess

from harness import wait_for

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--no-sandbox",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-extensions",
    "--disable-sync",
    "--hide-scrollbars",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser:
    """One tab. It answers a server's challenge with `password`, as a user would."""

    def __init__(self, folder):
        # Chromium reads descriptor 3 and writes 4.
        command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        self.process = subprocess.Popen(
            [*command, *FLAGS, f"--user-data-dir={folder}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self.unread, self.sent, self.session = b"", 0, {}
        self.password = None
        self.requests, self.errors = [], []
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Runtime", "Log"):
            self.call(f"{domain}.enable")
        self.call("Fetch.enable", handleAuthRequests=True)

    def close(self):
        self.process.stdin.close()
        self.process.wait(30)
        self.process.stdout.close()

    def send(self, method, **params):
        self.sent += 1
        message = {"id": self.sent, "method": method, "params": params} | self.session
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        return self.sent

    def call(self, method, **params):
        number = self.send(method, **params)
        while True:
            while b"\0" not in self.unread:
                assert select.select([self.process.stdout], [], [], 120)[0], "Chromium is silent"
                chunk = os.read(self.process.stdout.fileno(), 1 << 20)
                assert chunk, "Chromium has ended; is it installed?"
                self.unread += chunk
            text, self.unread = self.unread.split(b"\0", 1)
            message = json.loads(text)
            if message.get("id") == number:
                assert "error" not in message, message
                return message["result"]
            self.hear(message.get("method"), message.get("params"))

    def hear(self, event, params):
        if event == "Fetch.requestPaused":
            self.requests.append(params["request"]["url"])
            self.send("Fetch.continueRequest", requestId=params["requestId"])
        elif event == "Fetch.authRequired":
            given = {"response": "ProvideCredentials", "username": "me", "password": self.password}
            answer = given if self.password else {"response": "CancelAuth"}
            self.send(
                "Fetch.continueWithAuth",
                requestId=params["requestId"],
                authChallengeResponse=answer,
            )
        elif event in ("Runtime.exceptionThrown", "Log.entryAdded") or (
            event == "Runtime.consoleAPICalled" and params["type"] in ("warning", "error")
        ):
            self.errors.append(params)

    def open(self, url):
        self.call("Page.navigate", url=url)
        self.until("document.readyState == 'complete'")

    def reset(self):
        self.open("about:blank")
        self.requests.clear()
        self.errors.clear()

    def __call__(self, script):
        reply = self.call(
            "Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def until(self, script):
        return wait_for(lambda: self(script), 60, pause=0.1)

    def all(self, selector, attribute="innerText"):
        return self(f"[...document.querySelectorAll({selector!r})].map(e => e.{attribute})")

    def shows(self, selector, text):
        wait_for(lambda: any(text in own for own in self.all(selector)), 60, pause=0.1)

    def look(self, width, scheme):
        """The whole page as a PNG, at that width, in "light" or "dark"."""
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)
        screen = {"width": width, "deviceScaleFactor": 1, "mobile": False}
        for height in ("800", "document.documentElement.scrollHeight"):
            self.call("Emulation.setDeviceMetricsOverride", height=self(height), **screen)
            for _ in range(4):
                self("new Promise(requestAnimationFrame)")
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

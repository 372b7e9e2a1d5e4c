"""A strict stand-in for the Hub on loopback, with storage on a second port as on the real one.

test_stand_in.py holds it against the official client. A `Hub` is driven through:

- `push`, `add_user` and `grant`, to fill it;
- `inject`, `expire`, `busy`, `tamper` and `ignore_ranges`, for faults;
- `files`, `history`, `repositories`, `calls`, `accepted` and `violations`, to see what happened.
"""

import threading
from collections import Counter, defaultdict
from http.server import ThreadingHTTPServer

from . import reading, storage, writing
from .state import State, git_id, is_large
from .wire import Handler

__all__ = ["Hub", "git_id", "is_large"]


class Server(ThreadingHTTPServer):
    request_queue_size = 128


class Hub(State):
    def __init__(self, folder=None):
        """With a `folder`, large files stay on disk, and uploads are hashed only by `audit`."""
        super().__init__(folder)
        # (path, Authorization, Range) of every request, and a fuller record as wire.Call.
        self.requests = []
        self.calls = []
        # By (SHA-256, part number or 0): how often it was taken whole, and all bytes that came.
        self.accepted = Counter()
        self.received = Counter()
        # What no client may do, whatever the answer.
        self.violations = []

        # Called with a large file's bytes and first offset; returns what is really sent.
        self.tamper = lambda body, start: body
        self.ignore_ranges = False
        # So many requests to the Hub's own port get a 503.
        self.busy = 0
        self.faults = defaultdict(list)
        self.late_seconds = 1.5
        self.late = []

        self.page = 3
        # Larger files go in parts.
        self.chunk_size = 100_000
        self.largest_file = 50 * 10**9
        self.uploads = {}
        self.signatures = {}

        self.servers = [Server(("127.0.0.1", 0), Handler) for _ in range(2)]
        self.url, self.storage = (f"http://127.0.0.1:{s.server_port}" for s in self.servers)
        routes = [storage.HUB_ROUTES + writing.ROUTES + reading.ROUTES, storage.ROUTES]
        for server, own in zip(self.servers, routes, strict=True):
            server.hub, server.routes = self, own
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def inject(self, kind, *faults):
        """Each of the next requests of a kind meets one of `faults`. A kind is a route's function,
        such as create, models, preupload, batch, put, part, complete, verify, commit or download.

        None           nothing happens
        503            that status; or a status and headers, as in (429, {"Retry-After": "1"})
        "drop"         the connection closes halfway through the request
        "lose"         it takes effect, and the connection closes without an answer
        "late"         the answer is 504, and it takes effect after `late_seconds`
        a function     is called first and may block, to pause an upload; it returns one of these
        """
        self.faults[kind] += faults

    def expire(self):
        """Of all URLs that have been signed so far."""
        self.signatures.clear()

    def count(self, kind):
        return sum(call.kind == kind for call in self.calls)

    def settle(self):
        """Waits for the requests that were to take effect late."""
        for timer in self.late:
            timer.join()

    def environment(self, home):
        """The variables that point Quarry and the official client here."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "no_proxy": "*",
        }

    def close(self):
        for server in self.servers:
            server.shutdown()
            server.server_close()
            server.routes = None

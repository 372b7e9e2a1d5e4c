"""HTTP for the stand-in: routes, tokens, the record of requests, and injected faults."""

import contextlib
import json
import re
import threading
import time
from dataclasses import dataclass, field
from functools import cached_property
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

from .state import OnDisk, Token

API = r"/api/(?P<type>models|datasets)/(?P<name>[^/]+/[^/]+)"
SITE = r"/(?:(?P<type>datasets)/)?(?P<name>[^/]+/[^/]+?)"


@dataclass
class Call:
    kind: str
    method: str
    path: str
    to_storage: bool
    authorization: str | None
    time: float


@dataclass
class Reply:
    status: int = 200
    # Bytes, a file on disk, or what JSON can hold.
    body: object = b""
    headers: dict = field(default_factory=dict)
    # The part of a file on disk; for bytes, a length other than the true one.
    start: int = 0
    length: int | None = None


class Refusal(Exception):
    def __init__(self, status, message, code=None, **body):
        headers = {"X-Error-Message": message.encode("ascii", "replace").decode()}
        if code:
            headers["X-Error-Code"] = code
        self.reply = Reply(status, {"error": message} | body, headers)


def require(condition, status, message, code=None):
    if not condition:
        raise Refusal(status, message, code)


class Request:
    def __init__(self, handler, url, match):
        self.hub = handler.server.hub
        self.handler = handler
        self.headers = handler.headers
        self.path = url.path
        self.queries = parse_qs(url.query)
        self.query = {name: values[-1] for name, values in self.queries.items()}
        self.parts = {name: unquote(value or "") for name, value in match.groupdict().items()}
        self.dataset = self.parts.get("type") == "datasets"
        self.length = int(self.headers["Content-Length"] or 0)
        self.unread = self.length

    @cached_property
    def body(self):
        body = self.handler.rfile.read(self.length)
        self.unread -= len(body)
        if self.unread:
            raise ConnectionError
        return body

    def json(self, media_type="application/json"):
        require(self.headers.get_content_type() == media_type, 415, f"Expected {media_type}")
        return json.loads(self.body)

    @cached_property
    def token(self):
        if not self.headers["Authorization"]:
            return None
        known = self.hub.tokens | {self.hub.token: Token("me")}
        token = known.get(self.headers["Authorization"].removeprefix("Bearer "))
        require(token, 401, "Invalid credentials in Authorization header")
        return token

    def sees(self, repository):
        token = self.token
        if not repository.private:
            return token is not None or self.hub.token is None
        in_scope = token and (
            token.role != "fineGrained" or token.has("repo.content.read", repository.id)
        )
        return in_scope and token.role_in(repository.id) is not None

    @cached_property
    def repository(self):
        found = self.hub.find(self.parts["name"])
        status = 404 if self.token else 401
        visible = found and found.dataset in (None, self.dataset) and self.sees(found)
        require(visible, status, "Repository not found", "RepoNotFound")
        return found

    def may_download(self):
        repository, token = self.repository, self.token
        member = token and (token.user in repository.granted or token.role_in(repository.id))
        return not repository.gated or member

    def check_download(self):
        require(
            self.may_download(), 403 if self.token else 401, "Access is restricted", "GatedRepo"
        )

    def check_write(self, proposing=False):
        repository, token = self.repository, self.token
        require(token, 401, "Invalid username or password.")
        proposes = token.role == "write" or token.has("discussion.write", repository.id)
        allowed = token.may_write(repository.id, repository.creator) or proposing and proposes
        require(allowed, 403, "Forbidden: you must use a write token to upload to a repository.")

    @property
    def commit(self):
        revision = self.parts.get("revision") or "main"
        commit = self.repository.refs.get(revision, revision)
        require(commit in self.repository.log, 404, "Invalid rev id", "RevisionNotFound")
        return commit

    def site_url(self, repository):
        return f"{self.hub.url}/{'datasets/' if repository.dataset else ''}{repository.id}"

    def paged(self, entries):
        start = int(self.query.get("cursor", 0))
        end = start + min(self.hub.page, int(self.query.get("limit", 1000)))
        query = urlencode(self.queries | {"cursor": end}, doseq=True)
        link = {"Link": f'<{self.hub.url}{self.path}?{query}>; rel="next"'}
        return Reply(200, entries[start:end], link if end < len(entries) else {})

    def send_file(self, content, tamper=lambda body, start: body, **headers):
        status, start, end = 200, 0, len(content)
        if self.headers["Range"] and not self.hub.ignore_ranges:
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            start = int(first) if first else max(0, end - int(last))
            require(start < end, 416, "Range not satisfiable")
            status, end = 206, min(end, int(last) + 1) if first and last else end
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(content)}"
        body = content if isinstance(content, OnDisk) else tamper(content[start:end], start)
        return Reply(status, body, headers, start, end - start)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def serve(self):
        hub, url = self.server.hub, urlsplit(self.path)
        if self.server.routes is None:
            raise ConnectionError
        method = "GET" if self.command == "HEAD" else self.command
        routes = [*self.server.routes, (method, ".*", unknown)]
        route, match = next(
            (route, match)
            for verb, pattern, route in routes
            if verb == method and (match := re.fullmatch(pattern, url.path))
        )
        request = Request(self, url, match)
        to_storage = self.server is hub.servers[1]
        token = self.headers["Authorization"]
        with hub.lock:
            hub.requests.append((url.path, token, self.headers["Range"]))
            call = Call(route.__name__, self.command, url.path, to_storage, token, time.monotonic())
            hub.calls.append(call)
            fault = hub.faults[call.kind].pop(0) if hub.faults[call.kind] else None
            if hub.busy > 0 and not to_storage:
                hub.busy, fault = hub.busy - 1, 503
        if self.headers["Transfer-Encoding"]:
            hub.violations.append(f"a chunked body for {url.path}")
            self.close_connection, fault = True, 501
        if token and (to_storage or call.kind == "complete"):
            hub.violations.append(f"a token for {url.path}")
            fault = 400
        reply = self.meet(fault() if callable(fault) else fault, route, request)
        while request.unread and (skipped := self.rfile.read(min(request.unread, 1 << 20))):
            request.unread -= len(skipped)
        self.send(reply)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def meet(self, fault, route, request):
        if fault is None:
            return answer(route, request)
        if fault == "drop":
            self.rfile.read(request.length // 2)
            raise ConnectionError
        if fault == "lose":
            answer(route, request)
            raise ConnectionError
        if fault == "late":
            assert request.body
            timer = threading.Timer(request.hub.late_seconds, answer, (route, request))
            timer.start()
            request.hub.late.append(timer)
            fault = 504
        status, headers = fault if isinstance(fault, tuple) else (fault, {})
        return Reply(status, b"<html>Try again</html>", headers)

    def send(self, reply):
        body, headers = reply.body, reply.headers
        if not isinstance(body, bytes | OnDisk):
            body, headers = (
                json.dumps(body).encode(),
                headers | {"Content-Type": "application/json"},
            )
        length = len(body) if reply.length is None else reply.length
        self.send_response(reply.status)
        for name, value in (headers | {"Content-Length": length}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if isinstance(body, OnDisk):
            with body.path.open("rb") as file:
                self.connection.sendfile(file, reply.start, length)
        else:
            self.wfile.write(body)
            self.close_connection |= len(body) != length


def answer(route, request):
    try:
        reply = route(request)
    except Refusal as refusal:
        return refusal.reply
    except (KeyError, TypeError, ValueError) as error:
        request.hub.violations.append(f"a malformed request for {request.path}: {error!r}")
        return Reply(400, {"error": "Malformed request"})
    return reply if isinstance(reply, Reply) else Reply(200, reply)


def unknown(request):
    raise Refusal(404, "Sorry, we can't find the page you are looking for.")

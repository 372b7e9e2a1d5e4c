"""A stand-in for the Hub on loopback, with large files on a second port as on the real one."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

PAGE = 3


def git_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def is_large(name):
    return name.endswith((".safetensors", ".parquet"))


class Hub:
    def __init__(self):
        self.commits = {}
        self.heads = {}
        self.token = None
        # (path, Authorization, Range) of every request.
        self.requests = []
        # Called with a large file's bytes and first offset; returns what is really sent.
        self.tamper = lambda body, start: body
        self.ignore_ranges = False
        self.busy = 0
        self.servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
        self.url, self.storage = (f"http://127.0.0.1:{s.server_port}" for s in self.servers)
        for server in self.servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, repository, folder):
        files = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
        commit = git_id(b"".join(files.values()))
        self.commits[commit] = files
        self.heads[repository] = commit
        return commit

    def close(self):
        for server in self.servers:
            server.shutdown()
            server.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        self.send_header("Content-Length", len(body) if length is None else length)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub = self.server.hub
        url = urlsplit(self.path)
        parts = [unquote(part) for part in url.path.split("/")[1:]]
        hub.requests.append((url.path, self.headers["Authorization"], self.headers["Range"]))
        if parts[0] == "storage":
            return self.send_file(hub.commits[parts[1]][parts[2]], hub.tamper)
        if hub.busy > 0:
            hub.busy -= 1
            return self.reply(503)
        owner, name, action, revision, *rest = [
            part for part in parts if part not in ("api", "models", "datasets")
        ]
        allowed = hub.token is None or self.headers["Authorization"] == f"Bearer {hub.token}"
        if f"{owner}/{name}" not in hub.heads or not allowed:
            return self.reply(401, X_Error_Code="RepoNotFound")
        commit = hub.heads[f"{owner}/{name}"] if revision == "main" else revision
        if commit not in hub.commits:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if action == "revision":
            return self.reply(200, json.dumps({"id": f"{owner}/{name}", "sha": commit}).encode())
        if action == "tree":
            return self.send_page(hub.commits[commit], url)
        content = hub.commits[commit][rest[0]]
        if not is_large(rest[0]):
            return self.send_file(content, X_Repo_Commit=commit, ETag=f'"{git_id(content)}"')
        return self.reply(
            302,
            Location=f"{hub.storage}/storage/{commit}/{rest[0]}",
            X_Repo_Commit=commit,
            X_Linked_Etag=f'"{hashlib.sha256(content).hexdigest()}"',
            X_Linked_Size=len(content),
        )

    do_HEAD = do_GET

    def send_page(self, files, url):
        start = int(url.query.partition("cursor=")[2] or 0)
        entries = []
        for name, content in list(files.items())[start : start + PAGE]:
            entries.append(
                {"type": "file", "path": name, "size": len(content), "oid": git_id(content)}
            )
            if is_large(name):
                oid = hashlib.sha256(content).hexdigest()
                entries[-1]["lfs"] = {"oid": oid, "size": len(content), "pointerSize": 130}
        link = {"Link": f'<{self.server.hub.url}{url.path}?cursor={start + PAGE}>; rel="next"'}
        self.reply(200, json.dumps(entries).encode(), **(link if start + PAGE < len(files) else {}))

    def send_file(self, content, tamper=lambda body, start: body, **headers):
        status, start, body = 200, 0, content
        if self.headers["Range"] and not self.server.hub.ignore_ranges:
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            status, body = 206, content[start : last + 1]
            headers["Content_Range"] = f"bytes {start}-{last}/{len(content)}"
        self.reply(status, tamper(body, start), len(body), **headers)

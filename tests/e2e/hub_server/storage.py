"""LFS: the Hub signs URLs, and storage takes and gives bytes at them, as S3 does."""

import fcntl
import os
import secrets
import threading
from dataclasses import dataclass, field

from .state import InMemory, OnDisk, Repository
from .wire import SITE, Refusal, Reply, require

LFS = "application/vnd.git-lfs+json"


@dataclass
class Upload:
    """Each offer is an upload of its own, which knows nothing of another's parts."""

    name: str
    repository: Repository
    oid: str
    size: int
    chunk_size: int
    # (ETag, bytes) by number.
    parts: dict = field(default_factory=dict)
    # Threads that write to one file at once would spin on the kernel's lock.
    writing: threading.Lock = field(default_factory=threading.Lock)


class StorageRefusal(Refusal):
    def __init__(self, status, code):
        self.reply = Reply(status, f"<Error><Code>{code}</Code></Error>".encode())


def sign(hub, path):
    signature = secrets.token_hex(16)
    hub.signatures[signature] = path
    return f"{path}?X-Amz-Signature={signature}"


def check_signature(request):
    if request.hub.signatures.get(request.query.get("X-Amz-Signature")) != request.path:
        raise StorageRefusal(403, "AccessDenied")


def offer(request, oid, size, transfers):
    hub, repository = request.hub, request.repository
    if oid in repository.objects:
        return {}
    if size > hub.largest_file:
        return {"error": {"code": 422, "message": "Maximum individual file size is 50GB"}}
    name = secrets.token_hex(8)
    in_parts = size > hub.chunk_size and "multipart" in transfers
    hub.uploads[name] = Upload(name, repository, oid, size, hub.chunk_size if in_parts else size)
    if in_parts:
        # Out of order, as nothing promises one.
        numbers = range(-(-size // hub.chunk_size), 0, -1)
        table = {f"{n:05}": hub.storage + sign(hub, f"/upload/{name}/{n}") for n in numbers}
        href = hub.url + sign(hub, f"/api/complete_multipart/{name}")
        upload = {"href": href, "header": table | {"chunk_size": str(hub.chunk_size)}}
    else:
        upload = {"href": hub.storage + sign(hub, f"/upload/{name}")}
    verifier = {"href": f"{request.site_url(repository)}.git/info/lfs/objects/verify"}
    return {"actions": {"upload": upload, "verify": verifier}}


def batch(request):
    body = request.json(LFS)
    require(request.headers["Accept"] == LFS, 406, f"Expected {LFS}")
    require(body["operation"] == "upload" and body["hash_algo"] == "sha256", 422, "Unsupported")
    ref = body.get("ref", {}).get("name")
    request.check_write(proposing=ref is None or ref.startswith("refs/pr/"))
    require(ref is None or ref in request.repository.refs, 404, "Invalid ref", "RevisionNotFound")
    objects = [o | offer(request, o["oid"], o["size"], body["transfers"]) for o in body["objects"]]
    return {"transfer": "basic", "objects": objects}


def find_upload(request):
    check_signature(request)
    if request.parts["upload"] not in request.hub.uploads:
        raise StorageRefusal(404, "NoSuchUpload")
    return request.hub.uploads[request.parts["upload"]]


def splice(request, upload, offset):
    """Moves the body to the file inside the kernel, to leave the cores to the client."""
    source, sink = os.pipe()
    file = os.open(request.hub.folder / upload.oid, os.O_WRONLY | os.O_CREAT)
    try:
        fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, 1 << 20)
        count = os.pwrite(file, request.handler.rfile.read1(min(request.unread, 1 << 20)), offset)
        request.unread -= count
        offset += count
        while request.unread:
            count = os.splice(request.handler.connection.fileno(), sink, request.unread)
            if not count:
                raise ConnectionError
            request.unread -= count
            end = offset + count
            with upload.writing:
                while offset < end:
                    offset += os.splice(source, file, end - offset, offset_dst=offset)
    finally:
        for descriptor in (source, sink, file):
            os.close(descriptor)


def receive(request, upload, number):
    hub, start = request.hub, max(number - 1, 0) * upload.chunk_size
    if request.length != min(upload.chunk_size, upload.size - start):
        hub.violations.append(f"a wrong length for {request.path}")
        raise StorageRefusal(400, "InvalidRequest")
    try:
        content = splice(request, upload, start) if hub.folder else request.body
    finally:
        with hub.lock:
            hub.received[upload.oid, number] += request.length - request.unread
    etag = f'"{secrets.token_hex(16)}"'
    with hub.lock:
        upload.parts[number] = (etag, content)
        hub.accepted[upload.oid, number] += 1
    return Reply(200, b"", {"ETag": etag})


def store(hub, upload):
    if hub.folder:
        content = OnDisk(hub.folder / upload.oid, upload.oid)
    else:
        content = InMemory(b"".join(part for _, (_, part) in sorted(upload.parts.items())))
    # The real Hub has been seen to keep such bytes.
    if content.oid != upload.oid:
        hub.violations.append(f"wrong bytes for {upload.oid}")
        raise StorageRefusal(400, "BadDigest")
    upload.repository.objects[upload.oid] = content


def put(request):
    upload = find_upload(request)
    reply = receive(request, upload, 0)
    store(request.hub, upload)
    return reply


def part(request):
    return receive(request, find_upload(request), int(request.parts["number"]))


def complete(request):
    upload, body = find_upload(request), request.json(LFS)
    numbers = range(1, -(-upload.size // upload.chunk_size) + 1)
    sent = [{"partNumber": n, "etag": upload.parts.get(n, [None])[0]} for n in numbers]
    require(body == {"oid": upload.oid, "parts": sent}, 400, "InvalidPart")
    store(request.hub, upload)
    del request.hub.uploads[upload.name]
    return {}


def verify(request):
    request.check_write(proposing=True)
    body = request.json()
    stored = request.repository.objects.get(body["oid"])
    require(stored and len(stored) == body["size"], 404, "No such object")
    return {}


def download(request):
    check_signature(request)
    content = request.hub.commits[request.parts["commit"]][request.parts["path"]]
    # Like a SHA-256, and not the file's.
    return request.send_file(content, request.hub.tamper, ETag=f'"{"e" * 64}"')


HUB_ROUTES = [
    ("POST", SITE + r"\.git/info/lfs/objects/batch", batch),
    ("POST", SITE + r"\.git/info/lfs/objects/verify", verify),
    ("POST", r"/api/complete_multipart/(?P<upload>\w+)", complete),
]
ROUTES = [
    ("PUT", r"/upload/(?P<upload>\w+)", put),
    ("PUT", r"/upload/(?P<upload>\w+)/(?P<number>\d+)", part),
    ("GET", r"/storage/(?P<commit>\w+)/(?P<path>.+)", download),
]

"""What the stand-in holds: users, repositories and their commits."""

import hashlib
import threading
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

LARGEST_REGULAR = 10 << 20


def git_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def is_large(name):
    return name.endswith((".safetensors", ".parquet", ".gguf", ".onnx", ".bin", ".gz", ".zst"))


def goes_to_lfs(name, size):
    return size > 0 and (is_large(name) or size > LARGEST_REGULAR)


def timestamp(when=None):
    if isinstance(when, str):
        return when
    when = (when or datetime.now(UTC)).astimezone(UTC)
    return when.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def hash_file(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class InMemory(bytes):
    """A file in LFS. Other files are plain bytes."""

    def __init__(self, content):
        self.oid = hashlib.sha256(content).hexdigest()


@dataclass
class OnDisk:
    path: Path
    oid: str

    def __len__(self):
        return self.path.stat().st_size


def in_lfs(content):
    return isinstance(content, InMemory | OnDisk)


@dataclass
class Token:
    user: str
    # read, write or fineGrained.
    role: str = "write"
    # The user's role in each.
    orgs: dict = field(default_factory=dict)
    # A fine-grained token's permissions, by namespace or repository.
    scopes: dict = field(default_factory=dict)

    def has(self, permission, name):
        names = (name.lower(), name.lower().split("/")[0])
        return any(
            permission in given for key, given in self.scopes.items() if key.lower() in names
        )

    def role_in(self, name):
        roles = {key.lower(): role for key, role in self.orgs.items()} | {
            self.user.lower(): "admin"
        }
        return roles.get(name.lower().split("/")[0])

    def may_write(self, name, creator):
        allowed = self.role == "write" or self.has("repo.write", name)
        role = self.role_in(name)
        return allowed and (
            role in ("admin", "write") or role == "contributor" and creator == self.user
        )


@dataclass
class Commit:
    id: str
    parent: str | None
    title: str
    author: str
    date: str


@dataclass
class PullRequest:
    num: int
    title: str
    author: str
    base: str
    status: str = "open"


@dataclass
class Repository:
    id: str
    # None answers to both kinds of address.
    dataset: bool | None = None
    private: bool = False
    gated: bool | str = False
    created: str = field(default_factory=timestamp)
    tags: list = field(default_factory=list)
    weights: int | None = None
    creator: str | None = None
    granted: set = field(default_factory=set)
    # Commits by branch, and by refs/pr/N.
    refs: dict = field(default_factory=dict)
    log: dict = field(default_factory=dict)
    pull_requests: list = field(default_factory=list)
    # What LFS stores for it, by SHA-256.
    objects: dict = field(default_factory=dict)


class State:
    def __init__(self, folder):
        self.folder = folder
        self.lock = threading.RLock()
        self.repositories = {}
        # The files of each commit, by path.
        self.commits = {}
        self.tokens = {}
        # If set, it is a token of the user "me", and nothing can be read without a token.
        self.token = None
        # What a new repository is, whatever was asked for.
        self.forced_visibility = None

    @property
    def heads(self):
        return {name: repository.refs["main"] for name, repository in self.repositories.items()}

    def add_user(self, user="me", role="write", orgs=None, scopes=None):
        """Returns a new token. Its role is read, write or, with `scopes`, fineGrained."""
        token = "hf_" + hashlib.sha256(b"%d" % len(self.tokens)).hexdigest()[:34]
        self.tokens[token] = Token(
            user, "fineGrained" if scopes else role, orgs or {}, scopes or {}
        )
        return token

    def grant(self, repository, user="me"):
        """Access to a gated repository."""
        self.repositories[repository].granted.add(user)

    def push(self, repository, folder, branch="main", **metadata):
        """Makes `folder` the branch's content. `metadata` sets fields of Repository: created, tags,
        gated, weights, dataset or private."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): self.load(path) for path in paths}
        with self.lock:
            target = self.repositories.setdefault(repository, Repository(repository))
            for name, value in metadata.items():
                assert hasattr(target, name), name
                setattr(target, name, timestamp(value) if name == "created" else value)
            target.objects |= {file.oid: file for file in files.values() if in_lfs(file)}
            head = target.refs.get(branch)
            if head and self.commits[head] == files:
                return head
            return self.commit(target, branch, head, files, "Push", "somebody")

    def load(self, path):
        if not goes_to_lfs(path.name, path.stat().st_size):
            return path.read_bytes()
        return OnDisk(path, hash_file(path)) if self.folder else InMemory(path.read_bytes())

    def commit(self, repository, ref, parent, files, title, author):
        commit = git_id(f"{repository.id} {len(self.commits)}".encode())
        self.commits[commit] = files
        repository.log[commit] = Commit(commit, parent, title, author, timestamp())
        repository.refs[ref] = commit
        return commit

    def find(self, name):
        return next((r for r in self.repositories.values() if r.id.lower() == name.lower()), None)

    def files(self, repository, revision="main"):
        """Their bytes, by path."""
        return self.commits[self.repositories[repository].refs.get(revision, revision)]

    def history(self, repository, revision="main"):
        """Newest first. A repository that was made through the API starts with one commit."""
        found = self.repositories[repository]
        commits = [found.log[found.refs.get(revision, revision)]]
        while commits[-1].parent:
            commits.append(found.log[commits[-1].parent])
        return commits

    def audit(self, repository):
        objects = self.repositories[repository].objects
        assert objects
        for oid, stored in objects.items():
            assert hash_file(stored.path) == oid

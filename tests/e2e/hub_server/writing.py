"""The routes that make repositories, branches and commits."""

import base64
import json
import re

import yaml

from .state import LARGEST_REGULAR, PullRequest, Repository, git_id, goes_to_lfs, in_lfs
from .wire import API, Refusal, Reply, require

ATTRIBUTES = b"*.safetensors filter=lfs diff=lfs merge=lfs -text\n"


def create(request):
    hub, token, body = request.hub, request.token, request.json()
    require(token, 401, "Invalid username or password.")
    name = f"{body.get('organization') or token.user}/{body['name']}"
    require(re.fullmatch(r"\w([\w.-]{0,94}\w)?", body["name"]), 400, "Invalid name")
    require(token.may_write(name, token.user), 403, "You don't have the rights to create it")
    private = (hub.forced_visibility or body.get("visibility")) == "private"
    made = Repository(name, body.get("type") == "dataset", private, creator=token.user)
    with hub.lock:
        if hub.find(name):
            raise Refusal(409, "You already created this repo", url=request.site_url(made))
        hub.commit(made, "main", None, {".gitattributes": ATTRIBUTES}, "initial commit", token.user)
        hub.repositories[name] = made
    return {"url": request.site_url(made), "name": name}


def branch(request):
    request.check_write()
    repository, name = request.repository, request.parts["branch"]
    request.parts["revision"] = request.json().get("startingPoint")
    with request.hub.lock:
        require(name not in repository.refs, 409, "Reference already exists")
        repository.refs[name] = request.commit
    return {}


def card_errors(text):
    match = re.match(r"\s*---\r?\n(.*?)\r?\n---", text, re.DOTALL)
    try:
        card = (yaml.safe_load(match[1]) if match else None) or {}
    except yaml.YAMLError:
        card = None
    if not isinstance(card, dict):
        return ["Invalid YAML in README.md"]
    rules = {
        "license": r"[a-z0-9.-]+",
        "license_name": r"[a-z0-9.-]+",
        "license_link": r"https://\S+|LICENSE(\.md)?",
        "base_model": r"([\w.-]+/)?[\w.-]+",
        "base_model_relation": "adapter|merge|quantized|finetune",
    }
    errors = [
        f'"{key}" has an invalid value'
        for key, pattern in rules.items()
        if key in card
        for value in (card[key] if isinstance(card[key], list) else [card[key]])
        if not re.fullmatch(pattern, str(value))
    ]
    for model in card.get("model-index", []):
        for result in model.get("results", [{}]):
            complete = (
                "type" in result.get("task", {})
                and {"type", "name"} <= result.get("dataset", {}).keys()
                and all(
                    {"type", "value"} <= metric.keys() for metric in result.get("metrics", [{}])
                )
            )
            errors += [] if complete and "name" in model else ['"model-index" is incomplete']
    return errors


def validate(request):
    errors = [{"message": message} for message in card_errors(request.json()["content"])]
    return Reply(400 if errors else 200, {"errors": errors, "warnings": []})


def check_ref(request):
    """Returns whether a pull request is to be opened."""
    proposing, revision = request.query.get("create_pr") == "1", request.parts["revision"]
    request.check_write(proposing or revision.startswith("refs/pr/"))
    require(revision in request.repository.refs, 404, "Invalid rev id", "RevisionNotFound")
    return proposing


def preupload(request):
    check_ref(request)
    body, present = request.json(), request.hub.commits[request.commit]
    require(len(body["files"]) <= 256, 413, "Too many files")
    ignored = body.get("gitIgnore", present.get(".gitignore", b"").decode()).split()
    answers = []
    for file in body["files"]:
        path, size = file["path"], file["size"]
        sample = base64.b64decode(file["sample"], validate=True)
        require(len(sample) == min(size, 512), 400, "Invalid sample")
        large = goes_to_lfs(path, size) or b"\0" in sample
        mode = "lfs" if large else "regular"
        answers.append({"path": path, "uploadMode": mode, "shouldIgnore": path in ignored})
        if (old := present.get(path)) is not None:
            answers[-1]["oid"] = old.oid if in_lfs(old) else git_id(old)
    return {"files": answers}


def change(repository, files, key, value):
    path = value["path"]
    require(not {"", "..", ".git"} & set(path.rstrip("/").split("/")), 400, "Invalid path")
    if key == "file":
        require(value["encoding"] == "base64", 400, "Invalid encoding")
        content = files[path] = base64.b64decode(value["content"], validate=True)
        require(len(content) <= LARGEST_REGULAR, 400, "Files over 10 MiB must go into LFS")
        require(b"\0" not in content[:512], 400, "Binary files must go into LFS")
        require(path != "README.md" or not card_errors(content.decode()), 400, "Invalid metadata")
    elif key == "lfsFile":
        stored = repository.objects.get(value["oid"])
        require(value["algo"] == "sha256" and stored, 400, "An LFS pointer points to no file")
        require(value.get("size", len(stored)) == len(stored), 400, "Wrong size")
        files[path] = stored
        line = f"{path} filter=lfs diff=lfs merge=lfs -text\n".encode()
        if not path.endswith(".safetensors") and line not in files.get(".gitattributes", b""):
            files[".gitattributes"] = files.get(".gitattributes", b"") + line
    else:
        inside = [name for name in files if name.startswith(path.rstrip("/") + "/")]
        gone = {"deletedFile": files.keys() & {path}, "deletedFolder": inside}[key]
        require(gone, 404, f"{path} does not exist", "EntryNotFound")
        for name in gone:
            del files[name]


def commit(request):
    hub, repository, ref = request.hub, request.repository, request.parts["revision"]
    proposing = check_ref(request)
    require(request.headers.get_content_type() == "application/x-ndjson", 415, "Expected NDJSON")
    header, *lines = map(json.loads, request.body.splitlines())
    require(header["key"] == "header" and header["value"]["summary"] and lines, 400, "Bad commit")
    title, asked = header["value"]["summary"], header["value"].get("parentCommit")
    answer = {"success": True, "hookOutput": ""}
    with hub.lock:
        parent = request.commit
        if proposing and asked:
            require(asked in repository.log, 404, "Invalid rev id", "RevisionNotFound")
            parent = asked
        require(parent.startswith(asked or ""), 412, "A commit has happened since")
        files = dict(hub.commits[parent])
        for line in lines:
            change(repository, files, line["key"], line["value"])
        if proposing:
            number = len(repository.pull_requests) + 1
            repository.pull_requests.append(PullRequest(number, title, request.token.user, ref))
            ref = f"refs/pr/{number}"
            answer["pullRequestUrl"] = f"{request.site_url(repository)}/discussions/{number}"
        made = hub.commit(repository, ref, parent, files, title, request.token.user)
    return answer | {
        "commitOid": made,
        "commitUrl": f"{request.site_url(repository)}/commit/{made}",
    }


ROUTES = [
    ("POST", "/api/repos/create", create),
    ("POST", "/api/validate-yaml", validate),
    ("POST", API + "/branch/(?P<branch>[^/]+)", branch),
    ("POST", API + "/preupload/(?P<revision>[^/]+)", preupload),
    ("POST", API + "/commit/(?P<revision>[^/]+)", commit),
]

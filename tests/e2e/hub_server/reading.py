"""The routes that change nothing."""

from pathlib import PurePosixPath

from .state import git_id, in_lfs
from .storage import sign
from .wire import API, SITE, Reply, require

EXPANDABLE = {"sha", "createdAt", "lastModified", "gated", "private", "tags", "safetensors"}
EXPANDABLE |= {"author", "siblings", "config", "cardData", "pipeline_tag", "library_name"}


def whoami(request):
    token = request.token
    require(token, 401, "Invalid username or password.")
    access = {"displayName": "test", "role": token.role}
    if token.role == "fineGrained":
        kinds = dict.fromkeys(token.orgs, "org") | {token.user: "user"}
        scoped = [
            {"entity": {"type": kinds.get(name, "model"), "name": name}, "permissions": permissions}
            for name, permissions in token.scopes.items()
        ]
        access["fineGrained"] = {"canReadGatedRepos": True, "global": [], "scoped": scoped}
    orgs = [{"type": "org", "name": name, "roleInOrg": role} for name, role in token.orgs.items()]
    auth = {"type": "access_token", "accessToken": access}
    return {"type": "user", "name": token.user, "orgs": orgs, "auth": auth}


def describe(hub, repository, commit):
    fields = {
        "id": repository.id,
        "author": repository.id.split("/")[0],
        "sha": commit,
        "createdAt": repository.created,
        "lastModified": repository.log[commit].date,
        "private": repository.private,
        "gated": "manual" if repository.gated is True else repository.gated,
        "tags": list(repository.tags),
        "siblings": [{"rfilename": name} for name in hub.commits[commit]],
    }
    if repository.weights:
        weights = repository.weights
        fields["safetensors"] = {"parameters": {"BF16": weights}, "total": weights}
    return fields


def info(request):
    return describe(request.hub, request.repository, request.commit)


def models(request):
    fields = set(request.queries.get("expand", []))
    require(fields <= EXPANDABLE, 400, "Invalid option for expand")
    fields = {"id"} | (fields or {"createdAt", "private", "tags"})
    found = [
        describe(request.hub, repository, repository.refs["main"])
        for repository in list(request.hub.repositories.values())
        if not repository.dataset
        and request.sees(repository)
        and request.query.get("author") in (None, repository.id.split("/")[0])
        and set(request.queries.get("filter", [])) <= set(repository.tags)
    ]
    found.sort(key=lambda model: model[request.query.get("sort", "createdAt")], reverse=True)
    return request.paged([{k: v for k, v in model.items() if k in fields} for model in found])


def entry(request, path, content):
    listed = {"type": "file", "path": path, "size": len(content)}
    if not in_lfs(content):
        return listed | {"oid": git_id(content)}
    oid = content.oid if request.may_download() else "*" * 64
    lfs = {"oid": oid, "size": len(content), "pointerSize": 130}
    return listed | {"oid": git_id(content.oid.encode()), "lfs": lfs}


def tree(request):
    files = request.hub.commits[request.commit]
    entries = {path: entry(request, path, content) for path, content in files.items()}
    for path in files:
        for folder in map(str, PurePosixPath(path).parents[:-1]):
            entries[folder] = {"type": "directory", "path": folder, "size": 0, "oid": "0" * 40}
    top = PurePosixPath(request.parts["folder"])
    require(not top.parts or str(top) in entries, 404, "No such folder", "EntryNotFound")
    depth = None if request.query.get("recursive", "").lower() == "true" else 1
    inside = [path for path in sorted(entries) if top in list(PurePosixPath(path).parents)[:depth]]
    return request.paged([entries[path] for path in inside])


def resolve(request):
    request.check_download()
    commit = request.commit
    content = request.hub.commits[commit].get(request.parts["path"])
    headers = {"X-Repo-Commit": commit}
    if content is None:
        return Reply(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
    if not in_lfs(content):
        return request.send_file(content, ETag=f'"{git_id(content)}"', **headers)
    path = f"/storage/{commit}/{request.path.split('/resolve/', 1)[1].split('/', 1)[1]}"
    headers |= {"X-Linked-Etag": f'"{content.oid}"', "X-Linked-Size": len(content)}
    return Reply(302, b"", headers | {"Location": request.hub.storage + sign(request.hub, path)})


def refs(request):
    listed = {"branches": [], "tags": [], "converts": [], "pullRequests": []}
    for name, commit in list(request.repository.refs.items()):
        ref = name if name.startswith("refs/") else f"refs/heads/{name}"
        _, kind, short = ref.split("/", 2)
        group = {"heads": "branches", "pr": "pullRequests", "convert": "converts"}[kind]
        listed[group].append({"name": short, "ref": ref, "targetCommit": commit})
    if "include_prs" not in request.query:
        del listed["pullRequests"]
    return listed


def commits(request):
    return request.paged(
        [
            {
                "id": c.id,
                "title": c.title,
                "message": "",
                "date": c.date,
                "authors": [{"user": c.author}],
            }
            for c in request.hub.history(request.repository.id, request.commit)
        ]
    )


def auth_check(request):
    if request.parts["write"]:
        request.check_write()
    else:
        request.check_download()
    return b"OK"


def summarize(repository, proposal):
    return {
        "num": proposal.num,
        "title": proposal.title,
        "status": proposal.status,
        "author": {"name": proposal.author},
        "isPullRequest": True,
        "createdAt": repository.created,
        "repo": {"name": repository.id, "type": "dataset" if repository.dataset else "model"},
    }


def discussions(request):
    found = [
        summarize(request.repository, proposal)
        for proposal in request.repository.pull_requests
        if request.query.get("status", "all") in ("all", proposal.status)
        and request.query.get("author") in (None, proposal.author)
    ]
    start = int(request.query.get("p", 0)) * request.hub.page
    page = found[start : start + request.hub.page]
    return {"discussions": page, "count": len(found), "start": start}


def discussion(request):
    proposals, number = request.repository.pull_requests, int(request.parts["number"])
    require(1 <= number <= len(proposals), 404, "No such discussion")
    proposal = proposals[number - 1]
    changes = {"base": f"refs/heads/{proposal.base}"}
    details = {"changes": changes, "events": [], "filesWithConflicts": []}
    return summarize(request.repository, proposal) | details


ROUTES = [
    ("GET", "/api/whoami-v2", whoami),
    ("GET", "/api/models", models),
    ("GET", API + "(?:/revision/(?P<revision>[^/]+))?", info),
    ("GET", API + "/tree/(?P<revision>[^/]+)(?:/(?P<folder>.*))?", tree),
    ("GET", API + "/refs", refs),
    ("GET", API + "/commits/(?P<revision>[^/]+)", commits),
    ("GET", API + "/auth-check(?P<write>/write)?", auth_check),
    ("GET", API + "/discussions", discussions),
    ("GET", API + r"/discussions/(?P<number>\d+)", discussion),
    ("GET", SITE + "/resolve/(?P<revision>[^/]+)/(?P<path>.+)", resolve),
]

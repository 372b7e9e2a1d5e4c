"""The official client works against the stand-in Hub, and so vouches for the tests that use it."""

import http.client
import random
from urllib.parse import urlsplit

import pytest
from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    HfFileSystem,
    constants,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

FILES = {
    "README.md": b"---\nlicense: mit\n---\nA model.\n",
    "model.safetensors": random.Random(0).randbytes(350_000),
    "deep/er/small file.bin": random.Random(1).randbytes(5_000),
    "empty.txt": b"",
}


@pytest.fixture
def api(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "*")
    return HfApi(hub.url, token=hub.add_user())


@pytest.fixture
def folder(tmp_path):
    for name, content in FILES.items():
        (tmp_path / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "files" / name).write_bytes(content)
    return tmp_path / "files"


def status_of(call, *arguments, **options):
    with pytest.raises(HfHubHTTPError) as caught:
        call(*arguments, **options)
    return caught.value.response.status_code


@pytest.mark.parametrize("kind", ["model", "dataset"])
def test_what_is_uploaded_is_downloaded(hub, api, folder, tmp_path, kind):
    assert api.create_repo("me/new", private=True, repo_type=kind).repo_type == kind
    assert api.create_repo("me/new", repo_type=kind, exist_ok=True).repo_id == "me/new"
    commit = api.upload_folder(repo_id="me/new", folder_path=folder, repo_type=kind)
    assert [hub.count(kind) for kind in ("put", "part", "complete", "verify")] == [1, 4, 1, 2]
    info = api.repo_info("me/new", repo_type=kind)
    assert (info.private, info.sha) == (True, commit.oid)
    copy = tmp_path / "copy"
    api.snapshot_download("me/new", repo_type=kind, local_dir=copy)
    assert {name: (copy / name).read_bytes() for name in FILES} == FILES
    assert api.upload_folder(repo_id="me/new", folder_path=folder, repo_type=kind).oid == commit.oid
    with pytest.raises(RepositoryNotFoundError):
        api.repo_info("me/new", repo_type=kind, token=hub.add_user("other"))


def test_branches_pull_requests_and_deletions(hub, api, folder):
    api.create_repo("me/new")
    first = api.repo_info("me/new").sha
    second = api.upload_folder(repo_id="me/new", folder_path=folder).oid
    api.create_branch("me/new", branch="a/b", revision=first)
    assert status_of(api.create_branch, "me/new", branch="a/b") == 409
    heads = {ref.name: ref.target_commit for ref in api.list_repo_refs("me/new").branches}
    assert heads == {"main": second, "a/b": first}

    def commit(*operations, **options):
        return api.create_commit("me/new", operations, commit_message="Change", **options)

    for number in range(1, 5):
        addition = CommitOperationAdd("new.bin", b"%d" % number)
        assert commit(addition, revision="a/b", create_pr=True).pr_num == number
    found = api.get_repo_discussions("me/new", author="me", discussion_status="open")
    assert [proposal.num for proposal in found] == [1, 2, 3, 4]
    assert api.get_discussion_details("me/new", 4).target_branch == "refs/heads/a/b"
    assert "new.bin" in api.list_repo_files("me/new", revision="refs/pr/4")

    assert status_of(commit, CommitOperationDelete("empty.txt"), parent_commit=first) == 412
    commit(CommitOperationDelete("empty.txt"), parent_commit=second)
    commit(CommitOperationDelete("deep/"))
    assert api.list_repo_files("me/new") == [".gitattributes", "README.md", "model.safetensors"]
    assert [c.commit_id for c in api.list_repo_commits("me/new")][2:] == [second, first]
    with pytest.raises(RemoteEntryNotFoundError):
        commit(CommitOperationDelete("empty.txt"))
    with pytest.raises(RevisionNotFoundError):
        commit(CommitOperationAdd("x", b"x"), revision="missing")
    with pytest.raises(ValueError, match='"license" has an invalid value'):
        commit(CommitOperationAdd("README.md", b"---\nlicense: My Own\n---\n"))


def test_listings_come_in_pages(hub, api, folder):
    for day in range(1, 8):
        created = f"2026-01-0{day}T00:00:00.000Z"
        hub.push(f"org/m{day}", folder, created=created, weights=day, tags=["a"], gated=day == 7)
    hub.push("other/model", folder)
    hub.push("org/data", folder, dataset=True)
    fields = ["sha", "createdAt", "gated", "tags", "safetensors"]
    models = list(api.list_models(author="org", sort="created_at", expand=fields))
    assert hub.count("models") == 3
    assert [(m.id, m.sha, m.created_at.day, m.safetensors.total, m.tags) for m in models] == [
        (f"org/m{day}", hub.heads[f"org/m{day}"], day, day, ["a"]) for day in range(7, 0, -1)
    ]
    assert [model.gated for model in models[:2]] == ["manual", False]

    assert [e.path for e in api.list_repo_tree("org/data", "deep", repo_type="dataset")] == [
        "deep/er"
    ]
    files = HfFileSystem(endpoint=hub.url, token=api.token, skip_instance_cache=True)
    with files.open("datasets/org/data/model.safetensors", block_size=100) as file:
        file.seek(1234)
        assert file.read(50) == FILES["model.safetensors"][1234:1284]
    assert hub.requests[-1][2].startswith("bytes=1234-")


def test_tokens_have_their_rights(hub, api, folder):
    hub.push("org/gated", folder, gated=True)
    with pytest.raises(GatedRepoError):
        api.auth_check("org/gated")
    hub.grant("org/gated")
    api.auth_check("org/gated")
    assert status_of(api.auth_check, "org/gated", write=True) == 403
    assert status_of(api.create_repo, "org/new") == 403
    assert status_of(api.create_repo, "me/new", token=hub.add_user(role="read")) == 403
    assert status_of(api.whoami, token="hf_unknown") == 401
    member = hub.add_user("you", orgs={"org": "write"})
    assert api.whoami(member)["orgs"][0]["name"] == "org"
    api.auth_check("org/gated", write=True, token=member)


def test_storage_is_strict(hub, api):
    def put(body, **headers):
        connection = http.client.HTTPConnection(urlsplit(hub.storage).netloc)
        connection.request("PUT", "/upload/abc", body, headers)
        return connection.getresponse().status

    assert put(b"x") == 403
    assert put(b"x", Authorization="Bearer x") == 400
    assert put(None, **{"Transfer-Encoding": "chunked"}) == 501
    api.create_repo("me/new")
    changed = CommitOperationAdd("a.bin", b"first")
    changed.path_or_fileobj = b"later"
    with pytest.raises(RuntimeError, match="a.bin"):
        api.create_commit("me/new", [changed], commit_message="Add")
    assert [v.split(" for ")[0] for v in hub.violations] == [
        "a token",
        "a chunked body",
        "wrong bytes",
    ]
    hub.violations.clear()

"""The Hub client by itself, against the stand-in: uploads, their faults, and listings."""

import hashlib
import json
import random
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import HUB_PROBE, wait_for

FILES = {
    "README.md": b"---\nlicense: mit\n---\nA model.\n",
    "config.json": b"{}",
    "empty.bin": b"",
    'logs/a "b" #é?.txt': b"Done.\r\n",
    "model.safetensors": random.Random(0).randbytes(2_350_000),
    "small.bin": random.Random(1).randbytes(5_000),
    "twin.bin": random.Random(1).randbytes(5_000),
}
PARTS = 24
STREAMS = 8
REPOSITORY = "me/model"


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def fill(folder, files):
    shutil.rmtree(folder, ignore_errors=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


class Client:
    def __init__(self, quarry, hub):
        self.probe, self.hub = quarry, hub
        self.probe.program = HUB_PROBE
        self.state = quarry.folder / "state"
        self.folder = fill(quarry.folder / "files", FILES)
        self.sign_in()

    def sign_in(self, *arguments, **options):
        self.probe.env["HF_TOKEN"] = self.hub.add_user(*arguments, **options)

    def words(self, command="publish", **settings):
        defaults = {"id": REPOSITORY, "folder": self.folder, "state": self.state}
        return command, json.dumps(defaults | settings, default=str)

    def publish(self, **settings):
        return self.probe(*self.words(**settings)).stdout

    def failure(self, command="publish", status=2, **settings):
        message = self.probe(*self.words(command, **settings), status=status).stderr
        assert self.probe.env["HF_TOKEN"] not in message and "Signature" not in message
        return message

    def check(self, **settings):
        self.probe(*self.words("check", **settings))

    def refusal(self, **settings):
        """What the check says early, and publishing says too, before it sends a file."""
        sent = self.hub.received.total()
        message = self.failure("check", **settings)
        assert self.failure(**settings) == message
        assert self.hub.received.total() == sent
        return message

    def assert_published(self, revision="main", files=FILES, commits=2):
        found = dict(self.hub.files(REPOSITORY, revision))
        listed = json.loads(found.pop("quarry.json"))["files"]
        del found[".gitattributes"]
        assert found == files
        assert {k: v["sha256"] for k, v in listed.items()} == {
            k: sha256(v) for k, v in files.items()
        }
        assert len(self.hub.history(REPOSITORY, revision)) == commits
        assert not list(self.state.glob("*"))

    def assert_sent_once(self):
        assert list(self.hub.accepted.values()) == [1] * (PARTS + 1)
        assert {call.authorization for call in self.hub.calls if call.to_storage} == {None}


@pytest.fixture
def client(quarry, hub):
    return Client(quarry, hub)


def test_an_upload_is_one_commit_to_a_private_repository(client, hub):
    client.check()
    assert {call.method for call in hub.calls} == {"GET"}
    url = client.publish(summary='A "title"\n')
    assert url == f"{hub.url}/{REPOSITORY}/commit/{hub.heads[REPOSITORY]}"
    assert hub.repositories[REPOSITORY].private
    assert hub.history(REPOSITORY)[0].title == 'A "title"\n'
    client.assert_published()

    (client.folder / "config.json").write_text("differs, as a log would")
    client.check(id="ME/Model")
    assert client.publish(id="ME/Model") == url
    client.assert_published()
    client.assert_sent_once()


def test_faults_cost_no_second_commit_or_part(client, hub):
    hub.inject("create", "lose")
    hub.inject("preupload", 503)
    hub.inject("batch", 429, 500)
    hub.inject("put", "drop", "lose")
    hub.inject("part", None, "drop", 503, None, 429, "drop", 500)
    hub.inject("complete", 502, "lose")
    hub.inject("commit", 409, "lose")
    assert client.publish().endswith(hub.heads[REPOSITORY])
    assert not any(hub.faults.values())
    client.assert_published()
    client.assert_sent_once()


def test_a_lost_answer_on_a_used_connection_sends_no_file_twice(client, hub):
    fill(client.folder, {f"{n}.bin": b"%d" % n for n in range(8)})
    hub.inject("put", *[None] * 4, *["lose"] * 4)
    client.publish()
    assert list(hub.accepted.values()) == [1] * 8


def test_expired_urls_are_asked_for_again(client, hub):
    fill(client.folder, {"small.bin": FILES["small.bin"]})
    hub.inject("put", hub.expire)
    client.publish()
    fill(client.folder, FILES)
    together = threading.Barrier(STREAMS, hub.expire, timeout=60)

    def expire_under_all_streams():
        together.wait()

    hub.inject("part", *[expire_under_all_streams] * STREAMS)
    client.publish(identity="second")
    assert hub.count("put") == 2 and hub.count("part") > PARTS
    client.assert_published(commits=3)
    client.assert_sent_once()


def kill_in_the_middle(client, hub):
    """After ten parts, when every stream is held up."""
    held, release = [], threading.Event()
    hub.inject(
        "part", *[None] * 10, *[lambda: held.append(1) or release.wait(60) and "drop"] * STREAMS
    )
    process = client.probe.start(*client.words())
    wait_for(lambda: len(held) == STREAMS)
    process.kill()
    process.wait()
    release.set()
    assert len(hub.history(REPOSITORY)) == 1


def publish_the_small_file(client):
    """So that it cannot be caught on its way."""
    fill(client.folder, {"small.bin": FILES["small.bin"]})
    client.probe.env["QUARRY_CRASH_AT"] = f"hub.file_sent:1:{client.probe.folder}/crashed"
    client.failure(status=-signal.SIGKILL)
    fill(client.folder, FILES)


def test_a_killed_upload_goes_on(client, hub, tmp_path):
    publish_the_small_file(client)
    kill_in_the_middle(client, hub)
    (notes,) = client.state.iterdir()
    assert notes.stat().st_mode & 0o777 == 0o600
    token = client.probe.env["HF_TOKEN"].encode()
    assert not [
        path for path in tmp_path.rglob("*") if path.is_file() and token in path.read_bytes()
    ]
    with notes.open("a") as file:
        file.write('\n{"crc":1,"etag":"\\"cut sho')
    client.publish()
    client.assert_published()
    client.assert_sent_once()


def test_a_killed_upload_whose_urls_expired_starts_that_file_again(client, hub):
    publish_the_small_file(client)
    kill_in_the_middle(client, hub)
    hub.expire()
    client.publish()
    client.assert_published()
    assert hub.count("put") == 1


@pytest.mark.parametrize("pull_request", [False, True])
@pytest.mark.parametrize("fault", ["lose", "late", 503, "killed", "late and killed"])
def test_a_commit_in_doubt_is_made_once(client, hub, fault, pull_request):
    settings = {"pull_request": pull_request, "settle_seconds": 1 if fault == 503 else 60}
    if fault == "killed":
        client.probe.env["QUARRY_CRASH_AT"] = f"hub.committed:1:{client.probe.folder}/crashed"
        client.failure(status=-signal.SIGKILL, **settings)
    elif fault == "late and killed":
        hub.inject("commit", lambda: process.kill() or "late")
        process = client.probe.start(*client.words(**settings))
        assert process.wait() == -signal.SIGKILL
    else:
        hub.inject("commit", fault)
    url = client.publish(**settings)
    hub.settle()
    assert url.endswith("/discussions/1" if pull_request else hub.heads[REPOSITORY])
    assert len(hub.repositories[REPOSITORY].log) == 2
    client.assert_published("refs/pr/1" if pull_request else "main")
    client.assert_sent_once()


@pytest.mark.parametrize("header", [{"Retry-After": "1"}, {"RateLimit": '"api";r=0;t=1'}])
def test_a_rate_limit_is_waited_out(client, hub, tmp_path, header):
    hub.push("org/source", fill(tmp_path / "source", {"small.bin": FILES["small.bin"]}))
    kinds = ("commit", "models", "download")
    for kind in kinds:
        hub.inject(kind, (429, header))
    with ThreadPoolExecutor() as pool:
        listing = pool.submit(client.probe, "models", "org")
        download = pool.submit(client.probe, "fetch", "org/source")
        client.publish(pull_request=True)
        listing.result()
        download.result()
    for kind in kinds:
        refused, again = [call.time for call in hub.calls if call.kind == kind]
        assert again - refused >= 2


def test_a_long_wait_can_be_ended(client, hub):
    hub.inject("batch", *[(429, {"Retry-After": "900"})] * 2)
    assert "no longer wanted" in client.failure(status=1, stop_after=1)
    hub.inject("models", (429, {"Retry-After": "300"}), (429, {"Retry-After": "86400"}))
    process = client.probe.start("models", "org")
    wait_for(lambda: hub.count("models"))
    process.terminate()
    assert process.wait(60) == 1
    assert "try again in 1440 minutes" in client.probe("models", "org", status=1).stderr


@pytest.mark.parametrize("name", ["config.json", "small.bin", "model.safetensors"])
def test_bytes_that_differ_from_their_digest_are_never_stored(client, hub, name):
    fill(client.folder, {name: FILES[name][:-1] + b"!"})
    message = client.failure(status=1, digests={name: sha256(FILES[name])})
    assert f"{name} does not match its digest" in message
    assert not hub.repositories[REPOSITORY].objects and not hub.count("commit")
    fill(client.folder, FILES)
    client.publish(digests={name: sha256(content) for name, content in FILES.items()})
    client.assert_published()


def test_a_file_that_changes_after_it_was_hashed_is_never_stored(client, hub):
    fill(client.folder, {"model.safetensors": FILES["model.safetensors"]})

    def change():
        with (client.folder / "model.safetensors").open("r+b") as file:
            file.write(b"later")

    hub.inject("batch", change)
    assert "does not match its digest" in client.failure(status=1)
    assert not hub.count("complete")


def test_a_new_upload_replaces_the_last(client, hub):
    client.publish()
    files = {"model.safetensors": FILES["model.safetensors"], "new/config.json": b"[]"}
    fill(client.folder, files)
    client.publish(identity="second")
    client.assert_published(files=files, commits=3)
    client.assert_sent_once()
    assert "an upload of org/source, not of org/other" in client.refusal(subject="org/other")


@pytest.mark.parametrize("name", ["notes.txt", "README.md", "small.bin", "quarry.json"])
def test_files_of_others_stay_unless_they_may_go(client, hub, tmp_path, name):
    client.publish()
    hub.push(REPOSITORY, fill(tmp_path / "edited", hub.files(REPOSITORY) | {name: b"Mine."}))
    message = client.refusal(identity="second")
    assert "publish.overwrite" in message and (name in message or "and 5 more" in message)
    client.publish(others="remove")
    client.assert_published(commits=4)


def test_a_file_that_comes_during_the_upload_is_not_lost(client, hub, tmp_path):
    theirs = fill(tmp_path / "theirs", {"notes.txt": b"Mine."})
    hub.inject("commit", lambda: hub.push(REPOSITORY, theirs) and None)
    assert "notes.txt" in client.failure()
    assert list(hub.files(REPOSITORY)) == ["notes.txt"]


def test_a_branch_takes_over_no_files(client, hub, tmp_path):
    client.publish(subject="org/other")
    client.check(branch="formats/4bit")
    files = {"config.json": b"[]"}
    fill(client.folder, files)
    client.publish(branch="formats/4bit")
    client.assert_published("formats/4bit", files)
    client.assert_published()


def test_each_upload_has_one_open_pull_request(client, hub):
    fill(client.folder, {"config.json": b"{}"})

    def propose(**settings):
        return int(client.publish(pull_request=True, **settings).rpartition("/discussions/")[2])

    assert [propose(identity=name) for name in "abcdad"] == [1, 2, 3, 4, 1, 4]
    assert propose(identity="a", branch="other") == 5
    hub.repositories[REPOSITORY].pull_requests[0].status = "closed"
    assert propose(identity="a") == 6
    assert len(hub.history(REPOSITORY)) == 1

    hub.repositories[REPOSITORY].private = False
    client.sign_in("stranger")
    assert "may write" in client.refusal(is_private=False)
    client.check(is_private=False, pull_request=True)
    assert propose(identity="a", is_private=False) == 7


def test_logs_that_race_for_one_data_set_all_arrive(client, hub, tmp_path):
    logs = {f"runs/{n}.log": b"Failed %d." % n for n in range(5)}

    def add(name):
        folder = fill(tmp_path / name, {name: logs[name]})
        client.publish(folder=folder, dataset=True, others="keep")

    hub.inject("commit", "lose")
    with ThreadPoolExecutor(len(logs)) as pool:
        list(pool.map(add, logs))
    add("runs/0.log")
    assert hub.files(REPOSITORY).keys() == logs.keys() | {".gitattributes"}
    assert len(hub.history(REPOSITORY)) == 1 + len(logs)
    assert hub.repositories[REPOSITORY].dataset and hub.repositories[REPOSITORY].private


def test_nothing_goes_to_a_public_repository_unasked(client, hub):
    hub.forced_visibility = "public"
    assert "is public" in client.failure()
    assert "is public" in client.refusal()
    assert not hub.count("preupload")
    hub.forced_visibility = None
    client.publish(id="me/open", is_private=False)
    assert not hub.repositories["me/open"].private


WRITE = ["repo.content.read", "repo.write"]


@pytest.mark.parametrize(
    ("token", "words"),
    [
        ({"orgs": {"org": "write"}}, None),
        ({"orgs": {"org": "contributor"}}, None),
        ({"orgs": {"org": "admin"}, "scopes": {"org": WRITE}}, None),
        ({"orgs": {"org": "admin"}, "role": "read"}, "may only read"),
        ({"orgs": {"org": "read"}}, "the role 'read'"),
        ({}, "no member of org"),
        ({"orgs": {"org": "admin"}, "scopes": {"me": WRITE}}, "give the token write access"),
        ({"orgs": {"org": "admin"}, "scopes": {"org": WRITE[:1]}}, "give the token write access"),
    ],
)
def test_the_check_knows_who_may_create(client, hub, token, words):
    client.sign_in(**token)
    if words:
        assert words in client.failure("check", id="org/new")
        assert "HTTP 403" in client.failure(id="org/new")
    else:
        client.check(id="org/new")
        assert not hub.repositories
        client.publish(id="org/new")
        client.check(id="org/new")


def test_tokens_that_cannot_write_are_refused(client, hub):
    client.publish()
    client.sign_in(role="read")
    assert "may only read" in client.failure("check")
    assert "may only read" in client.failure("check", pull_request=True)
    assert "may write" in client.failure(identity="second")
    for token in ("hf_unknown", "hf_a\r\nX-More: b", " \n"):
        client.probe.env["HF_TOKEN"] = token
        assert "HF_TOKEN" in client.refusal()


def test_what_the_hub_would_refuse_is_named(client, hub):
    for name in ["model", "a/b/c", "me/a--b", "me/a.git", "me/-a", "me/a?b", "me/" + "a" * 97]:
        assert "cannot name a Hub repository" in client.refusal(id=name)
    for name in ["", "a b", "../main", "refs/pr/1"]:
        assert "cannot name a branch" in client.refusal(branch=name)
    fill(client.folder, FILES | {"quarry.json": b"{}"})
    assert "named 'quarry.json'" in client.failure()
    fill(client.folder, FILES | {"README.md": b"---\nlicense: My Own\n---\n"})
    assert '"license" has an invalid value' in client.failure()
    assert not hub.repositories

    with (fill(client.folder, FILES) / "huge.gguf").open("wb") as sparse:
        sparse.truncate(51 * 10**9)
    message = client.failure(digests={"huge.gguf": "0" * 64})
    assert "huge.gguf (51" in message and "50 GB or more" in message
    fill(client.folder, {"model.safetensors": FILES["model.safetensors"]})
    hub.inject("complete", 413)
    assert "refuses model.safetensors" in client.failure()
    hub.push(REPOSITORY, fill(client.folder, FILES | {".gitignore": b"config.json"}))
    assert "keeps config.json out" in client.failure(others="keep")


def test_a_large_download_is_hashed_as_it_comes(client, hub, tmp_path):
    content = random.Random(2).randbytes(50_000_000)
    hub.push("org/source", fill(client.folder, {"model.safetensors": content}))
    hub.tamper = lambda body, start: body[:20_000_000]
    client.probe("fetch", "org/source")
    assert hub.count("download") == 3
    (fetched,) = tmp_path.glob("hf/hub/*/snapshots/*/model.safetensors")
    assert sha256(fetched.read_bytes()) == sha256(content)


def test_models_are_listed_from_every_page(client, hub):
    for day in range(1, 8):
        created = f"2026-01-0{day}T00:00:00.000Z"
        hub.push(f"org/m{day}", client.folder, created=created, weights=day << 32, gated=day > 5)
    hub.push("org/m1", client.folder, weights=None, tags=["license:mit"])
    hub.push("other/model", client.folder)
    hub.grant("org/m6")
    hub.inject("models", None, 503)
    assert json.loads(client.probe("models", "org").stdout) == [
        {
            "id": f"org/m{day}",
            "commit": hub.heads[f"org/m{day}"],
            "created": f"2026-01-0{day}T00:00:00.000Z",
            "gated": day > 5,
            "weights": day << 32 if day > 1 else 0,
            "tags": [] if day > 1 else ["license:mit"],
            "may_download": day < 7,
        }
        for day in range(7, 0, -1)
    ]
    assert client.probe("models", "org&author=other").stdout == "[]"


def test_the_token_follows_no_link_to_another_port(client, hub):
    hub.inject("models", (302, {"Location": hub.storage + "/elsewhere"}))
    client.probe("models", "org", status=2)
    assert (hub.calls[-1].to_storage, hub.calls[-1].authorization) == (True, None)


def test_a_post_follows_no_redirect(client, hub):
    hub.inject("unknown", (307, {"Location": hub.storage + "/elsewhere"}))
    assert client.probe("post", hub.url + "/hook", "{}").stdout == "307"
    assert [call.method for call in hub.calls] == ["POST"]

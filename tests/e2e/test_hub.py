"""Downloads, against a stand-in Hub that the Python client also accepts."""

import threading

import pyarrow
import pyarrow.parquet
import pytest
from harness import Quarry, digests, wait_for
from huggingface_hub import scan_cache_dir, snapshot_download
from models import make_model

LARGE = 100_000


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "hf/hub"


@pytest.fixture
def hub(hub, quarry, recipe, tiny):
    hub.push("org/tiny", tiny)
    quarry.env["HF_ENDPOINT"] += "/"
    quarry.write(recipe | {"model": "org/tiny", "quantize": {"method": "rtn"}, "eval": False})
    return hub


def assert_fetched(cache, tiny):
    folder = snapshot_download("org/tiny", cache_dir=cache, local_files_only=True)
    assert digests(type(tiny)(folder)) == digests(tiny)
    assert not scan_cache_dir(cache).warnings


def storage_ranges(hub):
    return [span for path, _, span in hub.requests if path.startswith("/storage")]


def test_the_token_reaches_the_hub_alone(quarry, hub, cache, tiny):
    hub.token = "hf_secret"
    assert "HF_TOKEN" in quarry.refusal()
    quarry.env["HF_TOKEN"] = "hf_secret\n"
    hub.busy = 2
    report = quarry.run()
    assert report["model"] == f"org/tiny@{hub.heads['org/tiny']}"
    assert {token for path, token, _ in hub.requests if path.startswith("/storage")} == {None}
    written = [p for root in (quarry.home, quarry.out) for p in root.rglob("*") if p.is_file()]
    assert not [path for path in written if b"hf_secret" in path.read_bytes()]
    assert_fetched(cache, tiny)


def test_the_python_tools_cache_is_used(quarry, hub, cache):
    snapshot_download("org/tiny", cache_dir=cache, endpoint=hub.url, token=False)
    hub.requests.clear()
    quarry.run()
    assert not [path for path, _, _ in hub.requests if "/resolve/" in path]


def test_a_newer_commit_leaves_the_python_tools_copy_usable(quarry, hub, cache, tiny, tmp_path):
    snapshot_download("org/tiny", cache_dir=cache, endpoint=hub.url, token=False)
    hub.push("org/tiny", make_model(tmp_path / "newer", seed=1))
    quarry.plan()
    assert_fetched(cache, tiny)


def test_a_plan_reads_only_headers(quarry, hub):
    sent = []
    hub.tamper = lambda body, start: sent.append(len(body)) or body
    assert quarry.plan()["jobs"]["stages"]["fetch"] >= 1
    assert 0 < sum(sent) < 10_000


def test_a_revision_stays_pinned_and_needs_no_network(quarry, hub, tmp_path):
    old = hub.heads["org/tiny"]
    quarry.run()
    hub.push("org/tiny", make_model(tmp_path / "newer", seed=1))
    assert quarry.run()["jobs"]["executed"] > 0
    assert "no such revision" in quarry.refusal("--set", "model=org/tiny@v9")
    hub.close()
    assert quarry.run()["jobs"]["executed"] == 0
    assert quarry.run("--set", f"model=org/tiny@{old}")["jobs"]["executed"] == 0
    quarry.env["HF_HUB_OFFLINE"] = "1"
    assert "HF_HUB_OFFLINE" in quarry.refusal("--set", "model=org/other")


def test_broken_transfers_go_on_where_they_stopped(quarry, hub, cache, tiny):
    hub.tamper = lambda body, start: body[:LARGE]
    quarry.run()
    assert any(span.startswith(f"bytes={3 * LARGE}-") for span in storage_ranges(hub))
    assert_fetched(cache, tiny)


@pytest.mark.parametrize("ignore_ranges", [False, True])
def test_a_killed_download_goes_on(quarry, hub, cache, tiny, ignore_ranges):
    release = threading.Event()
    hub.tamper = lambda body, start: body[:LARGE] if start < LARGE else release.wait(60) and b""
    run = quarry.start("run", quarry.recipe)
    wait_for(lambda: any(span.startswith(f"bytes={LARGE}-") for span in storage_ranges(hub)))
    run.kill()
    run.wait()
    release.set()

    hub.tamper = lambda body, start: body
    hub.ignore_ranges = ignore_ranges
    hub.requests.clear()
    quarry.run()
    assert storage_ranges(hub)[-1].startswith(f"bytes={LARGE}-")
    assert_fetched(cache, tiny)


def test_wrong_bytes_never_enter_or_stay_in_the_cache(quarry, hub, cache, tiny, tmp_path):
    hub.tamper = lambda body, start: (
        body[:-1] + bytes([body[-1] ^ 1]) if len(body) > LARGE else body
    )
    assert "model.safetensors of org/tiny does not match the digest" in quarry.refusal()
    assert not [path for path in cache.rglob("blobs/*") if path.stat().st_size > 500_000]

    hub.tamper = lambda body, start: body
    quarry.run()
    (weights,) = cache.rglob("model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    other = Quarry(tmp_path / "other")
    other.env = quarry.env | {"QUARRY_HOME": str(other.home)}
    other.recipe = quarry.recipe
    other.run()
    assert_fetched(cache, tiny)


def test_a_listed_name_cannot_leave_the_cache(quarry, hub):
    hub.commits[hub.heads["org/tiny"]]["../../x_config.json"] = b"{}"
    assert "unsafe name" in quarry.refusal()


def test_a_data_set_is_read_from_its_training_split(quarry, hub, text, tmp_path):
    (tmp_path / "data").mkdir()
    for name, rows in [("test-0", ["Short."]), ("train-0", text.read_text().splitlines())]:
        pyarrow.parquet.write_table(
            pyarrow.table({"text": rows}), tmp_path / f"data/{name}.parquet"
        )
    hub.push("org/data", tmp_path / "data")
    report = quarry.run("--set", "eval={data: 'hf://datasets/org/data', samples: 4}")
    assert sum(path.endswith("org/data/revision/main") for path, _, _ in hub.requests) == 1
    assert "tokenize eval text" in report["done"]
    assert any(path.startswith("/datasets/org/data/resolve/") for path, _, _ in hub.requests)

"""Nights of a watch, with a real coordinator whose clock is moved, against the stand-in Hub."""

import json
import shutil
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml
from families import make_variant
from harness import edit_json, wait_for
from models import make_model
from safetensors.torch import load_file, save_file

from bench.judge import ROOT

LONG_AGO = "2020-01-01T00:00:00.000Z"


@pytest.fixture
def webhook():
    """Refuses the first post."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200 if server.refused else 503)
            (server.posts if server.refused else server.refused).append(body)
            self.end_headers()

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.posts, server.refused = [], []
    server.url = f"http://127.0.0.1:{server.server_port}/hook/very-secret"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


class Nights:
    """The schedule is due 12 hours from now, and then daily."""

    def __init__(self, hub, cluster, tiny, text):
        self.hub, self.cluster, self.quarry, self.tiny = hub, cluster, cluster.quarry, tiny
        self.quarry.env["HF_TOKEN"] = hub.add_user(orgs={"lab": "write"})
        self.file = self.quarry.folder / "nightly.yaml"
        gate = {"max_source_perplexity": 1e9}
        self.watch = {
            "schedule": f"0 {(datetime.now(UTC) + timedelta(hours=12)).hour} * * *",
            "sources": [{"author": "Maker", "names": "m-*", "max_weights": "40B"}],
            "recipe": {
                "quantize": {"method": "rtn"},
                "eval": {"data": str(text), "samples": 1, "tokens": 16, "gate": gate},
                "publish": "lab/{model}-{scheme}",
            },
        }
        self.releases = 0

    def add(self, status=0, **changes):
        self.file.write_text(yaml.safe_dump(self.watch | changes))
        return self.quarry("watch", "add", self.file, status=status)

    def release(self, name, source=None, value=None, config=None, **metadata):
        """With weights that no other has."""
        folder = self.quarry.folder / "released" / name
        shutil.copytree(source or self.tiny, folder, dirs_exist_ok=True)
        self.releases += 1
        weights = load_file(folder / "model.safetensors")
        weights["model.norm.weight"][0] = value or 1 + self.releases / 8
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        edit_json(folder / "config.json", **config or {})
        return self.hub.push(f"Maker/{name}", folder, **metadata)

    def edit_card(self, name):
        folder = self.quarry.folder / "released" / name
        (folder / "README.md").write_text("Better words")
        self.hub.push(f"Maker/{name}", folder)

    def stop(self):
        if running := self.cluster.members.pop("coordinator", None):
            running.kill()
            running.wait()

    def restart(self, day, **variables):
        self.stop()
        self.cluster.coordinator(QUARRY_CLOCK_SHIFT=str(day * 86400), **variables)

    def now(self, *words):
        return outcomes(
            json.loads(self.quarry("watch", "now", "--json", *words).stdout)[0]["nights"][0]
        )

    def runs(self):
        return json.loads(self.quarry("status", "--json").stdout)

    def published(self):
        """The number of uploads, by repository."""
        ours = [name for name in self.hub.repositories if name.startswith("lab/")]
        return {name[4:]: len(self.hub.history(name)) - 1 for name in ours}


def outcomes(night):
    assert not night["errors"]
    return {
        entry["model"].split("/")[1]: f"{entry['outcome']}: {entry.get('error', entry['reason'])}"
        for entry in night["models"]
    }


def assert_outcomes(found, **expected):
    expected = {name.replace("_", "-"): words for name, words in expected.items()}
    assert found.keys() - {"*"} == expected.keys()
    for name, words in expected.items():
        assert all(word in found[name] for word in words.split("...")), found[name]


@pytest.fixture
def nights(hub, cluster, tiny, text):
    return Nights(hub, cluster, tiny, text)


def test_three_nights(nights, hub, webhook, tmp_path):
    def morning(number):
        wait_for(lambda: nights.cluster.revive() or len(webhook.posts) == number, pause=0.1)
        return outcomes(webhook.posts[-1])

    for name in ("m-old", "m-untouched", "m-older"):
        nights.release(name, created=LONG_AGO)
    nights.restart(0)
    nights.cluster.worker()
    mistral = make_model(tmp_path / "mistral", "mistral")
    nights.add(webhook=webhook.url, families={"mistral": {"quantize": {"scheme": "W8A16"}}})
    nights.release("m-nan", value=float("nan"))
    first = nights.release("m-a")
    nights.release("m-mistral", mistral)
    nights.release("m-odd", config={"model_type": "<!channel>"})
    nights.release("m-fp8", config={"quantization_config": {"quant_method": "fp8"}})
    nights.release("m-awq", tags=["base_model:quantized:Maker/m-a"])
    nights.release("m-huge", weights=70 * 10**9)
    nights.release("m-gated", gated=True)
    nights.release("other")
    assert not nights.runs()

    nights.restart(1)
    night = morning(1)
    assert "3 models are older" in night["*"]
    assert_outcomes(
        night,
        m_nan="failed...model.norm.weight",
        m_a="published",
        m_mistral="published",
        m_odd="skipped...unknown model family",
        m_fp8="skipped...already quantized",
        m_awq="skipped...already quantized",
        m_huge="skipped...70B",
        m_gated="skipped...gated",
    )
    assert "<" not in webhook.posts[0]["text"] and webhook.refused == webhook.posts
    assert first.encode() in hub.files("lab/m-a-W4A16")["README.md"]
    assert "1 failed, 2 published" in nights.quarry("status").stdout
    assert hub.count("models") > 3

    # The coordinator dies once a run is in the ledger, before the pass is over.
    second = nights.release("m-a")
    nights.release("m-b")
    nights.release("m-old")
    nights.edit_card("m-mistral")
    nights.edit_card("m-older")
    hub.grant("Maker/m-gated")
    marker = tmp_path / "crashed"
    nights.stop()
    variables = {
        "QUARRY_CLOCK_SHIFT": str(2 * 86400),
        "QUARRY_CRASH_AT": f"after-release:2:{marker}",
    }
    nights.cluster.add("coordinator", "coordinator", "--listen", "127.0.0.1:0", **variables)
    morning(3)
    assert marker.exists()
    assert_outcomes(
        outcomes(webhook.posts[1]) | outcomes(webhook.posts[2]),
        m_a="published...weights have changed",
        m_old="published...weights have changed",
        m_b="published...new",
        m_gated="published",
        m_mistral="skipped...same as before",
        m_older="skipped...same as before",
    )
    assert second.encode() in hub.files("lab/m-a-W4A16")["README.md"]

    # After four days away, one pass catches up.
    nights.release("m-nan")
    nights.restart(6)
    assert_outcomes(morning(4), m_nan="published")
    assert nights.now() == {}
    once = dict.fromkeys([f"m-{name}-W4A16" for name in ("b", "gated", "nan", "old")], 1)
    assert nights.published() == once | {"m-a-W4A16": 2, "m-mistral-W8A16": 1}
    assert len(nights.runs()) == 8

    morning(5)
    cache = tmp_path / "hf/hub"
    wait_for(lambda: not list(cache.rglob("*.safetensors")))
    assert not [path for path in cache.rglob("blobs/*") if path.stat().st_size > 500_000]
    nights.quarry("backup", tmp_path / "backup")
    assert b"very-secret" not in (tmp_path / "backup").read_bytes()
    assert "very-secret" not in nights.quarry("watch", "list", "--json").stdout


def test_backfill_the_cap_dry_runs_and_second_looks(nights, hub):
    for day, name in enumerate("abcd", 1):
        nights.release(f"m-{name}", created=f"2020-01-0{day}T10:00:00.000Z", tags=["license:mit"])
    nights.release("m-closed", tags=["license:other"])
    nights.watch["sources"][0]["licenses"] = ["MIT"]
    nights.watch |= {"backfill": "2020-01-02", "nightly_cap": 2}
    nights.watch["recipe"]["eval"]["gate"]["max_kl"] = 1e-9
    nights.release("m-closed", created="2020-02-01T00:00:00.000Z")
    assert "until `quarry coordinator`" in nights.add().stderr
    assert "need a coordinator" in nights.quarry("watch", "now", status=2).stderr
    closed = "skipped...licence is other"
    for _ in range(2):
        preview = nights.now("--dry-run")
        assert_outcomes(preview, m_b="would run", m_c="would run", m_d="cap of 2", m_closed=closed)

    nights.restart(0)
    assert not nights.runs()
    assert_outcomes(nights.now(), m_b="running", m_c="running", m_d="deferred", m_closed=closed)
    nights.release("m-b")
    assert_outcomes(nights.now(), m_b="deferred...earlier weights", m_d="deferred...cap")
    nights.cluster.worker()

    def settle():
        wait_for(lambda: all(run["state"] != "running" for run in nights.runs()), pause=0.2)

    settle()
    nights.add(nightly_cap=9)
    assert_outcomes(nights.now(), m_b="weights have changed", m_d="new")
    settle()
    assert nights.now() == {} and nights.published() == {}

    del nights.watch["recipe"]["eval"]["gate"]["max_kl"]
    nights.add(nightly_cap=9)
    hub.inject("validate", *[400] * 9)
    again = "running...another template"
    assert_outcomes(nights.now(), m_b=again, m_c=again, m_d=again)
    settle()
    nights.add(nightly_cap=20)
    again = "could not publish"
    assert_outcomes(nights.now(), m_b=again, m_c=again, m_d=again)
    settle()
    assert nights.published() == {f"m-{name}-W4A16": 1 for name in "bcd"}
    nights.quarry("watch", "remove", "nightly")
    assert json.loads(nights.quarry("watch", "list", "--json").stdout) == []


def test_a_failed_download_is_tried_again_and_a_removed_watch_leaves_its_runs_whole(nights, hub):
    nights.restart(0)
    nights.add()
    nights.release("m-a")
    # Planning reads only the header.
    hub.tamper = lambda body, start: body if len(body) < 100_000 else bytes(len(body))
    assert_outcomes(nights.now(), m_a="")
    wait_for(lambda: nights.runs()[0]["state"] == "failed", pause=0.2)
    hub.tamper = lambda body, start: body
    assert_outcomes(nights.now(), m_a="running...cut short")
    (run,) = [own["run"] for own in nights.runs() if own["state"] == "running"]
    wait_for(lambda: "safetensors: done" in nights.quarry("logs", run).stdout, pause=0.2)

    nights.stop()
    nights.quarry("watch", "remove", "nightly")
    nights.restart(0)
    nights.cluster.worker()
    wait_for(lambda: all(own["state"] != "running" for own in nights.runs()), pause=0.2)
    assert nights.published() == {"m-a-W4A16": 1}


def test_a_bad_watch_is_refused_when_it_is_added(nights):
    recipe = nights.watch["recipe"]
    for changes, cause in [
        ({"schedule": "2:00"}, "five fields"),
        ({"time_zone": "Europe/Berlim"}, "Europe/Berlin"),
        ({"sources": []}, "needs 'sources'"),
        ({"sources": ["Qwen/Qwen3*"]}, "before the slash"),
        ({"sources": [{"author": "Qwen", "max_weights": 40}]}, "such as 40B"),
        ({"backfill": "2026-02-30"}, "or a date"),
        ({"webhook": "file:///tmp/x"}, "https://"),
        ({"families": {"qwen9": {}}}, "qwen9"),
        (
            {"families": {"llama": {"quantise": {}}}},
            "line 3: unknown key 'families.llama.quantise'",
        ),
        ({"recipe": recipe | {"model": "a/b"}}, "has no 'model'"),
        ({"recipe": recipe | {"outputs": ["ggml"]}}, "gguf"),
        ({"recipe": recipe | {"publish": "lab/one"}}, "{model}"),
        ({"recipe": recipe | {"publish": "elsewhere/{model}"}}, "elsewhere"),
        ({"recipe": recipe | {"eval": {"data": "gone.txt"}}}, "gone.txt"),
    ]:
        assert cause in nights.add(status=2, **changes).stderr
    assert "no watch 'x'" in nights.quarry("watch", "remove", "x", status=2).stderr


def test_the_nightly_recipe_plans_a_new_qwen(nights, hub, tmp_path):
    nights.quarry.env["HF_TOKEN"] = hub.add_user(orgs={"my-org": "write"})
    nights.quarry("watch", "add", ROOT / "recipes/nightly.yaml")
    dense = make_variant(tmp_path / "dense", "qwen3")
    experts = make_variant(tmp_path / "experts", "qwen3_5_moe", linear_key_head_dim=32)
    for name, folder in [("Qwen3-1B", dense), ("Qwen3.6-A1B", experts)]:
        hub.push(f"Qwen/{name}", folder, tags=["license:apache-2.0"])
    assert nights.now("--dry-run") == dict.fromkeys(
        ["Qwen3-1B", "Qwen3.6-A1B"], "would run: it is new"
    )

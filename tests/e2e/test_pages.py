"""report.html and the dashboard in Chromium. Screenshots stay in each test's folder."""

import base64
import contextlib
import http.client
import json
import random
import re
import shutil
import ssl
from urllib.parse import urlsplit

import psutil
import pytest
import torch
import yaml
from browser import Browser
from families import edit_tensors, make_variant
from harness import finished_jobs, wait_for
from safetensors.torch import load_file

MARKUP = "<img src=x onerror=hacked=1></script><script>hacked=1</script><!--"
ENDLESS = {"method": "autoround", "iterations": 1_000_000}


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("chromium"))
    yield browser
    browser.close()


@pytest.fixture
def browser(chromium):
    chromium.reset()
    return chromium


def dashboard_url(process):
    return wait_for(lambda: re.search(r"dashboard at (\S+)", process.log.read_text()))[1]


def embedded(page):
    return json.loads(re.search(r'<script id="run"[^>]*>(.*?)</script>', page)[1])


def assert_sound(browser, place, screenshots):
    """It fits each screen, ran only its own script, and asked for nothing from elsewhere."""
    for width in (1280, 390):
        pictures = {scheme: browser.look(width, scheme) for scheme in ("light", "dark")}
        assert browser("document.documentElement.scrollWidth") == width
        for scheme, picture in pictures.items():
            screenshots.with_name(f"{screenshots.name}-{width}-{scheme}.png").write_bytes(picture)
        assert "rgb(17, 20, 24)" in browser("getComputedStyle(document.body).backgroundColor")
    assert browser("typeof hacked") == "undefined" and not browser.all("img")
    assert all(url.startswith(place) for url in browser.requests)
    assert not browser.errors


def plotted(browser, section, field):
    """What the chart library has drawn in a section."""
    return browser.until(f"""[...Bokeh.index].filter(view => view.el.closest("#{section}"))
        .filter(view => view.has_finished()).flatMap(view => view.model.renderers?.slice(-1) ?? [])
        .flatMap(renderer => [...renderer.data_source.data.{field}])""")


def tooltips(browser, selector):
    """Moves the pointer to some place in a chart's first lane, and reads all shadow trees."""
    box = browser(f"document.querySelector({selector!r}).getBoundingClientRect().toJSON()")
    x = box["x"] + random.random() * box["width"]
    browser.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=box["y"] + 20)
    return browser("""(function read(root) {
        const inner = [...root.querySelectorAll("*")].map(e => e.shadowRoot).filter(Boolean);
        return inner.map(tree => tree.textContent + read(tree)).join();
    })(document)""")


def test_a_run_with_a_failing_job_is_followed_and_then_reported(
    browser, cluster, quick, tiny, tmp_path
):
    quarry = cluster.quarry
    model = shutil.copytree(tiny, tmp_path / MARKUP)
    quarry("certify", "localhost")
    url = dashboard_url(cluster.coordinator("--dashboard", "127.0.0.1:0"))
    browser.password = (quarry.home / "secrets/submitter.token").read_text().strip()
    browser.open(url)
    browser.shows("#runs", "None yet")

    outputs = ["auto_round", {"format": "gptq", "quantize": ENDLESS | {"scheme": "W8A16"}}]
    run = cluster.submit(quick | {"model": model, "outputs": outputs})
    browser.shows("#running", "none is connected")
    worker = cluster.worker("--name", "<img src=y>")
    browser.shows("#workers", "tune block 0 of gptq")
    browser.shows("#heading", " left")
    assert "tune gptq, block 0: running, 0 of 1 jobs done" in browser.all("#grid td", "title")
    assert browser.all("h1") == [str(model)] and browser.all("#workers b") == ["<img src=y>"]

    def kill_it(status):
        for job in status.get("running", []):
            if job["job"] == "tune block 0 of gptq" and job["loss"]:
                with contextlib.suppress(IndexError, psutil.NoSuchProcess):
                    worker.children()[0].kill()
        return status["state"] == "failed"

    cluster.until(kill_it)
    browser.shows("#heading", "failed 5 times")
    browser.shows("#failures .error", "on <img src=y>: ")
    browser.shows("#failures .error", "died of SIGKILL")
    browser.shows("#failures pre", "tune block 0 of gptq: will be retried")
    cells = browser.all("#grid td[data-state]", "title")
    assert "tune gptq, block 0: failed, 0 of 1 jobs done" in cells
    assert "tune auto_round, block 1: done, 1 of 1 jobs done" in cells
    assert_sound(browser, url, tmp_path / "failed")

    quarry("resume", run, "--set", "outputs.1.quantize.iterations=5", "--wait")
    browser.shows("#scores", "Perplexity")
    assert browser.password not in "".join(browser.requests)
    cluster.members["coordinator"].kill()
    browser.shows("#notice", "does not answer")

    # The ledger has it all.
    cluster.members["coordinator"].wait()
    cluster.coordinator()
    quarry("fetch", run, "--out", quarry.out)
    page = (quarry.out / "report.html").as_uri()
    browser.reset()
    browser.open(page)
    report = json.loads((quarry.out / "report.json").read_text())
    scores = [output["eval"] for output in report["outputs"]]
    (row,) = [row.split("\t") for row in browser.all("#scores tr") if row.startswith("Perplexity")]
    figures = [scores[0]["source_perplexity"], *(own["perplexity"] for own in scores)]
    assert [float(cell.split()[0]) for cell in row[1:]] == pytest.approx(figures, rel=1e-3)
    assert plotted(browser, "size", "y") == [*(own["kl"] for own in scores), 0]
    assert plotted(browser, "size", "x")[-1] == (model / "model.safetensors").stat().st_size / 1e6
    names, errors = plotted(browser, "blocks", "name"), plotted(browser, "blocks", "y")
    errors = dict(zip(names, errors, strict=True))
    assert 0 < 4 * errors["tune block 1 of gptq"] < errors["tune block 1 of auto_round"] < 50
    assert plotted(browser, "losses", "name").count("tune block 0 of auto_round") == 20
    attempts = plotted(browser, "timeline", "value")
    assert sum(own.startswith("failed") for own in attempts) >= 5
    assert sum(own.startswith("done") for own in attempts) == len(finished_jobs(cluster.log()))
    assert browser.all("h1") == [str(model)]
    assert_sound(browser, page, tmp_path / "report")
    wait_for(lambda: "on <img src=y>" in tooltips(browser, "#timeline .chart"), 60, pause=0.1)
    assert not browser.errors


def test_the_report_has_layers_errors_and_starved_experts(browser, quarry, recipe, tmp_path):
    model = make_variant(tmp_path / "model", "qwen3_moe", num_experts_per_tok=1)

    def starve(tensors):
        router = tensors["model.layers.0.mlp.gate.weight"]
        router[1], router[3] = -router[0], 0

    edit_tensors(model, starve)
    rounded = {"method": "rtn", "scheme": "FP8"}
    outputs = ["auto_round", {"format": "compressed_tensors", "name": "fp8", "quantize": rounded}]
    quarry.write(recipe | {"model": model, "quantize": {}, "outputs": outputs, "eval": False})
    quarry.run()
    page = quarry.out / "report.html"
    browser.open(page.as_uri())
    assert browser.all("#experts td") == ["model.layers.0.mlp.experts", "3 (0)"]
    cells = browser.all("#layers td", "title")
    assert any(cell.startswith("mlp.experts.*.up_proj, block 2: ") for cell in cells)
    shown = [cell for cell in cells if cell.startswith("self_attn.o_proj, block 1: ")][-1]
    name = "model.layers.1.self_attn.o_proj.weight"
    source = load_file(model / "model.safetensors")[name].float()
    made = load_file(quarry.out / "fp8/model.safetensors")
    error = torch.dist(made[name].float() * made[name + "_scale"], source) / source.norm()
    assert float(shown.split()[-2]) == pytest.approx(100 * error.item(), rel=0.1)
    assert_sound(browser, page.as_uri(), tmp_path / "experts")

    # As for a run that ended before the ledger kept traces.
    text = page.read_text()
    older = json.dumps(embedded(text) | {"plan": [], "spans": [], "source_bytes": 0})
    page.write_text(re.sub(r'(?<=type="application/json">)[^<]*', lambda _: older, text, count=1))
    browser.open(page.as_uri())
    browser.shows("#blocks", "None was measured")
    assert not browser.errors


def test_the_report_shows_how_a_target_was_spent(browser, quarry, recipe, tmp_path):
    quantize = {"method": "rtn", "target": {"bits": 5}}
    quarry.write(recipe | {"quantize": quantize, "outputs": ["auto_round", "onnx"], "eval": False})
    outputs = quarry.run()["outputs"]
    page = (quarry.out / "report.html").as_uri()
    browser.open(page)
    browser.shows("#budget", "for a target of 5 bits")
    shown = {title.split(",")[0] for title in browser.all("#budget td[title]", "title")}
    choices = [choice for output in outputs for choice in output["budget"]["choices"]]
    assert shown == {"{layers}: {scheme}".format(**choice) for choice in choices}
    assert_sound(browser, page, tmp_path / "budget")


def test_quarry_run_serves_the_dashboard_on_request(browser, quarry, quick, tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / MARKUP)
    quarry.write(quick | {"model": model, "quantize": ENDLESS})
    process = quarry.start("run", quarry.recipe, "--dashboard", "--threads", 1)
    url = dashboard_url(process)
    browser.password = (quarry.home / "token").read_text().strip()
    browser.open(url)
    browser.shows("#running", "tune block 0 of auto_round")
    browser.shows("#log", MARKUP)
    assert_sound(browser, url, tmp_path / "running")
    said = process.log.read_text()
    assert str(quarry.home / "token") in said and browser.password not in said


def test_the_dashboard_shows_a_watchs_nights(browser, cluster, hub, tiny, tmp_path):
    quarry = cluster.quarry
    hub.push("maker/tiny", tiny)
    quarry.env["HF_TOKEN"] = hub.add_user(orgs={"lab": "write"})
    watch = {
        "schedule": "0 2 29 2 *",
        "backfill": "all",
        "sources": [{"author": "maker", "min_weights": "1B"}],
        "recipe": {"publish": "lab/{model}"},
    }
    (tmp_path / "nightly.yaml").write_text(yaml.safe_dump(watch))
    url = dashboard_url(cluster.coordinator("--dashboard", "127.0.0.1:0"))
    quarry("watch", "add", "nightly.yaml")
    quarry("watch", "now")
    browser.password = (quarry.home / "token").read_text().strip()
    browser.open(url)
    browser.shows("#watches summary", "1 skipped")
    assert browser.all("#watches .item b") == ["maker/tiny"]
    assert_sound(browser, url, tmp_path / "watch")


def test_every_request_needs_a_readers_token_and_tls_off_loopback(cluster):
    quarry = cluster.quarry
    words = "--dashboard", "0.0.0.0:0"
    refusal = quarry("coordinator", "--listen", "127.0.0.1:0", *words, status=2).stderr
    assert "--dashboard 0.0.0.0:0 needs TLS" in refusal
    quarry("certify", "localhost")
    url = urlsplit(dashboard_url(cluster.coordinator(*words)))
    assert url.scheme == "https"
    trust = ssl.create_default_context(cafile=quarry.home / "secrets/ca.pem")

    def get(path, token):
        connection = http.client.HTTPSConnection("localhost", url.port, context=trust)
        pair = base64.b64encode(f"me:{token}".encode()).decode()
        connection.request("GET", path, headers={"Authorization": f"Basic {pair}"} if token else {})
        reply = connection.getresponse()
        reply.read()
        connection.close()
        return reply

    roles = "worker", "monitor", "submitter"
    tokens = [(quarry.home / f"secrets/{role}.token").read_text().strip() for role in roles]
    for path, found in {"/": 200, "/overview": 200, "/run?id=0": 404, "/other": 404}.items():
        statuses = [get(path, token).status for token in (None, "wrong", *tokens)]
        assert statuses == [401, 401, 403, 403, found]
    policy = get("/", tokens[-1]).headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none'; script-src 'sha256-")

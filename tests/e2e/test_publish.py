"""Runs that publish to the stand-in Hub, and what the official client then finds there."""

import json
import re
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import yaml
from harness import Quarry, digests, edit_json, wait_for
from safetensors.torch import load_file, save_file

from bench import judge

# Random weights predict no English.
ANY_SOURCE = {"max_source_perplexity": 1e9}
CARD = "---\nlicense: other\nlicense_name: tiny-1.0\nlanguage: ['no', en]\n---\n# Tiny\n"
REPO = "lab/tiny-W4A16"


@pytest.fixture
def plain(hub, quarry, own_model, text):
    """A quick recipe that publishes a model of the Hub's."""
    (own_model / "README.md").write_text(CARD)
    (own_model / "LICENSE").write_text("Terms")
    commit = hub.push("maker/tiny", own_model)
    quarry.env["HF_TOKEN"] = hub.add_user(orgs={"lab": "write"})
    return {
        "model": f"maker/tiny@{commit}",
        "quantize": {"method": "rtn"},
        "eval": {"data": text, "samples": 2, "tokens": 32, "gate": ANY_SOURCE},
        "publish": {"repo": "lab/{model}-{scheme}"},
    }


def without(recipe, key):
    return {k: v for k, v in recipe.items() if k != key}


def assert_nothing_private(files, quarry, *more):
    private = [quarry.env["HF_TOKEN"], str(quarry.folder.parent), str(Path.home()), "127.0.0.1"]
    for name, content in files.items():
        if name.startswith(("quarry", "logs", "README")):
            assert not [word for word in (*private, *more) if word in content.decode()], name
            assert not re.search(rf"(?<![\w-]){socket.gethostname()}(?![\w-])", content.decode())


def test_an_upload_is_loaded_as_its_card_says_and_its_recipe_makes_it_again(
    hub, quarry, plain, text, tmp_path
):
    tuned = {"quantize": {"skip": ["*.0.mlp.down_proj"]}}
    quarry.write(plain | tuned | {"calibration": {"data": text, "samples": 4, "tokens": 32}})
    (output,) = quarry.run()["outputs"]
    assert output["published"] == f"{hub.url}/{REPO}/commit/{hub.heads[REPO]}"
    assert hub.repositories[REPO].private and len(hub.history(REPO)) == 2
    files = hub.files(REPO)
    assert_nothing_private(files, quarry)
    assert json.loads(files["quarry/report.json"])["outputs"][0]["eval"] == output["eval"]
    (log,) = [content for name, content in files.items() if name.startswith("quarry/logs/")]
    assert b"tune block 1 of auto_round: done" in log
    token = quarry.env["HF_TOKEN"].encode()
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and token in p.read_bytes()]

    card = files["README.md"].decode()
    metadata = yaml.safe_load(card.split("---\n")[1])
    assert metadata.items() >= yaml.safe_load(CARD.split("---\n")[1]).items()
    assert (metadata["base_model"], metadata["base_model_relation"]) == ("maker/tiny", "quantized")
    assert plain["model"].split("@")[1] in card and f"{output['eval']['kl']:.4g}" in card
    download, load = re.findall(r"```\w+\n(.*?)```", card, re.DOTALL)
    user = {"cwd": tmp_path, "env": quarry.env | {"HF_HOME": str(tmp_path / "user")}, "check": True}
    subprocess.run([Path(sys.executable).with_name("hf"), *download.split()[1:]], **user)
    load += "import torch; torch.save(model(torch.arange(9)[None]).logits, 'logits.pt')"
    subprocess.run([sys.executable, "-c", load], **user)
    made, downloaded = digests(quarry.out / "auto_round"), tmp_path / "tiny-W4A16"
    assert made.items() <= digests(downloaded).items()
    (expected,) = judge.predict(tmp_path / "model", [list(range(9))])
    found = torch.load(tmp_path / "logits.pt")[0].float().log_softmax(-1)
    assert torch.nn.functional.kl_div(found, expected, log_target=True, reduction="batchmean") < 0.1

    again = Quarry(tmp_path / "again")
    again.env = quarry.env | {"QUARRY_HOME": str(again.home)}
    again.recipe = downloaded / "quarry/recipe.yaml"
    shutil.copy(text, again.recipe.parent)
    again.run()
    assert digests(again.out / "auto_round") == made


def test_every_format_is_published_whole_with_a_recipe_that_plans_the_same(
    hub, quarry, plain, tmp_path
):
    outputs = [
        "gptq",
        {"format": "compressed_tensors", "quantize": {"scheme": "FP8"}},
        {"format": "onnx", "precision": "int8"},
        {"format": "gguf", "type": "Q4_K_M"},
        {"format": "gguf", "type": "F16", "name": "half"},
        {"format": "mlc", "type": "q4f16_1"},
    ]
    quarry.write(plain | {"outputs": outputs, "publish": {"repo": "lab/all", "branch": "{name}"}})
    planned = quarry.plan()["outputs"]
    quarry.run()
    for output in planned:
        files = hub.files("lab/all", output["name"])
        for path in (quarry.out / output["name"]).iterdir():
            assert files[path.name] == path.read_bytes()
        assert f"--revision {output['name']} " in files["README.md"].decode()
        quarry.recipe.write_bytes(files["quarry/recipe.yaml"])
        (again,) = quarry.plan("--set", f"eval.data={plain['eval']['data']}")["outputs"]
        assert again == output | {"repo": None}


def test_a_size_is_named_as_it_was_typed(hub, quarry, plain, text):
    plain["calibration"] = {"data": text, "samples": 4, "tokens": 32}
    for size in ["1MB", "900kB"]:
        plain["quantize"]["target"] = {"size": size}
        quarry.write(plain | {"publish": "lab/{model}-{scheme}"})
        assert quarry.plan()["outputs"][0]["repo"] == f"lab/tiny-{size}"


def test_a_targets_choice_is_published_as_overrides(hub, quarry, plain, text):
    plain["quantize"]["target"] = {"bits": 5}
    plain["calibration"] = {"data": text, "samples": 4, "tokens": 32}
    quarry.write(without(plain, "publish"))
    local = quarry.run()
    made = digests(quarry.out / "auto_round")
    quarry("publish", local["run"], "--repo", "lab/{model}-{scheme}")
    files = hub.files("lab/tiny-5bpw")
    (uploaded,) = json.loads(files["quarry/report.json"])["outputs"]
    assert uploaded["budget"] == local["outputs"][0]["budget"]
    quarry.recipe.write_bytes(files["quarry/recipe.yaml"])
    report = quarry.run("--set", f"eval.data={text}", "--set", f"calibration.data={text}")
    assert "budget" not in report["outputs"][0] and digests(quarry.out / "auto_round") == made


def test_an_output_that_fails_its_gate_is_kept_but_not_published(hub, quarry, plain):
    outputs = [
        {"format": "auto_round", "name": s, "quantize": {"scheme": s}} for s in ("W8A16", "W2A16")
    ]
    plain["eval"]["gate"] = ANY_SOURCE | {"max_kl": 0.001}
    plain["publish"]["failed_logs"] = "lab/logs"
    quarry.write(plain | {"outputs": outputs})
    report = quarry.run(status=3)
    good, bad = report["outputs"]
    assert good["published"] and "published" not in bad and "max_kl" in bad["failed_gates"][0]
    assert "output 'W2A16' failed its gate: KL is" in report["log"]
    assert digests(quarry.out / "W2A16")
    assert hub.repositories.keys() == {"maker/tiny", "lab/tiny-W8A16", "lab/logs"}
    logs = hub.repositories["lab/logs"]
    assert logs.private and logs.dataset
    assert b"failed its gate" in hub.files("lab/logs")[f"logs/{report['run']}.log"]
    assert_nothing_private(hub.files("lab/logs"), quarry)
    assert "failed its gate" in quarry("publish", report["run"], status=3).stderr
    assert "lab/tiny-W2A16" not in hub.repositories


def test_the_default_gates_stop_a_misread_source_and_a_broken_output(hub, quarry, plain, tmp_path):
    quarry.write(plain | {"eval": without(plain["eval"], "gate")})
    assert "max_source_perplexity is 100" in quarry.run(status=3)["log"]

    # One huge weight in each group, in a column that gets no input, rounds all others to zero.
    model = tmp_path / "model"
    weights = load_file(model / "model.safetensors")
    for name, tensor in weights.items():
        if name.endswith("layernorm.weight"):
            tensor[::32] = 0
        elif name.endswith(("v_proj.weight", "up_proj.weight")):
            tensor *= 30
            tensor[:, ::32] = 100
    weights["model.norm.weight"] *= 10
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    quarry.write(plain | {"model": model})
    assert "but max_kl is 0.75\n" in quarry.run(status=3)["log"]
    assert hub.repositories.keys() == {"maker/tiny"}


def test_what_could_not_be_published_is_refused_at_the_start(hub, quarry, plain, own_model):
    def refusal(**changes):
        quarry.write(plain | changes)
        return quarry.refusal()

    hub.push("lab/theirs", own_model, private=True)
    hub.push("lab/open", own_model)
    assert "did not put there" in refusal(publish="lab/theirs")
    assert "is public" in refusal(publish={"repo": "lab/open", "overwrite": True})
    assert "the source itself" in refusal(publish={"repo": "Maker/Tiny", "overwrite": True})
    assert "elsewhere" in refusal(publish="elsewhere/x")
    assert "{bits}" in refusal(publish="lab/{model}-{bits}")
    assert "OWNER/NAME" in refusal(publish="lab/my model")
    assert "would both go" in refusal(outputs=["gptq", "awq"])
    assert "needs eval" in refusal(eval=False)
    assert "add eval.tasks" in refusal(eval={"gate": {"min_accuracy": 0.5}})
    assert "from 0 to 1" in refusal(eval={"gate": {"min_top1": 90}})
    quarry.env["HF_TOKEN"] = hub.add_user(role="read", orgs={"lab": "write"})
    assert "read" in refusal()
    del quarry.env["HF_TOKEN"]
    assert "HF_TOKEN" in refusal()
    assert not any(call.method != "GET" for call in hub.calls)
    assert not list(quarry.out.glob("logs/*"))


def test_a_run_killed_during_its_upload_ends_in_one_commit(hub, quarry, plain):
    reached, released = threading.Event(), threading.Event()
    hub.inject("part", None, "drop", 503, None, lambda: reached.set() or released.wait() and "drop")
    hub.inject("batch", (429, {"Retry-After": "0"}))
    quarry.write(plain)
    process = quarry.start("run", quarry.recipe, "--out", quarry.out)
    assert reached.wait(60)
    # All other parts have gone through, and been noted.
    seen = [None]
    wait_for(lambda: seen.append(len(hub.calls)) or seen[-1] == seen[-2], pause=1.5)
    process.kill()
    process.wait()
    released.set()
    assert len(hub.history(REPO)) == 1

    hub.inject("commit", "lose")
    assert quarry.run()["done"] == ["publish auto_round"]
    assert quarry.run()["outputs"][0]["published"].endswith(hub.heads[REPO])
    assert len(hub.history(REPO)) == 2 and set(hub.accepted.values()) == {1}
    files = hub.files(REPO)
    assert files["model.safetensors"] == (quarry.out / "auto_round/model.safetensors").read_bytes()
    assert any(
        b"pack block 0 of auto_round: done" in files[name]
        for name in files
        if name.endswith(".log")
    )


def test_a_finished_run_is_published_later_and_a_failed_upload_loses_nothing(
    hub, quarry, plain, own_model
):
    quarry.write(without(plain, "publish") | {"model": own_model})
    run = quarry.run()["run"]
    assert "--repo" in quarry("publish", run, status=2).stderr
    words = "--repo", "lab/{model}", "--set", "publish.pull_request=true"
    assert f"{hub.url}/lab/model/discussions/1" in quarry("publish", run, *words).stdout
    files = hub.files("lab/model", "refs/pr/1")
    assert_nothing_private(files, quarry)
    assert b"license_name" in files["README.md"] and b"base_model:" not in files["README.md"]

    quarry("publish", run, "--set", "publish.pull_request=false")
    namesake = shutil.copytree(own_model, quarry.folder / "other/model")
    quarry.write(plain | {"model": namesake, "publish": "lab/model"})
    assert "holds an upload of ./model" in quarry.refusal()

    edit_json(own_model / "config.json", rms_norm_eps=1e-3)
    assert "have changed" in quarry("publish", run, status=2).stderr

    hub.inject("validate", *[400] * 3)
    quarry.write(plain)
    shutil.rmtree(quarry.out)
    report = quarry.run(status=1)
    assert "publish auto_round failed 3 times" in report["error"]
    assert digests(quarry.out / "auto_round") and REPO not in hub.repositories
    quarry("publish", report["run"])
    assert len(hub.history(REPO)) == 2


def test_a_damaged_blob_is_made_again_before_it_is_published(hub, quarry, plain):
    quarry.write(without(plain, "publish"))
    run = quarry.run()["run"]
    good = (quarry.out / "auto_round/model.safetensors").read_bytes()
    (blob,) = quarry.home.glob(
        f"store/**/{digests(quarry.out / 'auto_round')['model.safetensors']}*"
    )
    blob.chmod(0o644)
    blob.write_bytes(good[:-9] + b"x" * 9)
    quarry("publish", run, "--repo", REPO)
    assert hub.files(REPO)["model.safetensors"] == good


def test_a_damaged_piece_of_a_file_is_made_again_too(hub, quarry, plain):
    quarry.write(without(plain, "publish") | {"outputs": [{"format": "gguf", "type": "Q8_0"}]})
    run = quarry.run()["run"]
    (good,) = quarry.out.glob("gguf/*.gguf")
    whole = good.read_bytes()
    pieces = [path for path in quarry.home.glob("store/blobs/*") if path.read_bytes() in whole]
    piece = max(pieces, key=lambda path: path.stat().st_size)
    assert piece.stat().st_size < len(whole)
    piece.chmod(0o644)
    piece.write_bytes(piece.read_bytes()[:-9] + b"x" * 9)
    quarry("publish", run, "--repo", REPO)
    assert hub.files(REPO)[good.name] == whole


def test_submitters_publish_only_with_named_credentials(hub, cluster, plain, tmp_path):
    quarry, secrets = cluster.quarry, tmp_path / "secrets"
    quarry("certify", "localhost", "--out", secrets)
    token = hub.add_user("robot", orgs={"lab": "write", "team": "write"})
    named = {"name": "teams", "token": token, "namespaces": "Team"}
    (secrets / "hub.yaml").write_text(yaml.safe_dump({"credentials": [named]}))
    cluster.coordinator("--secrets", secrets)
    crash = f"before-put:1:{tmp_path / 'crashed'}"
    cluster.worker("--name", "gpu-box-3", QUARRY_CRASH_AT=crash)
    quarry.env["QUARRY_TOKEN_FILE"] = str(secrets / "submitter.token")
    for publish, cause in [
        (REPO, "no credential that may publish to lab"),
        ({"repo": REPO, "credential": "teams"}, "only to Team"),
        ({"repo": "team/x", "failed_logs": "lab/logs"}, "lab and team"),
        ({"repo": "team/x", "credential": "other"}, "no credential 'other'"),
    ]:
        quarry.write(plain | {"publish": publish})
        assert cause in quarry("submit", quarry.recipe, status=2).stderr
    assert "operator" in quarry("watch", "now", status=2).stderr

    cluster.submit(plain | {"publish": "team/x"})
    cluster.finish()
    assert hub.history("team/x")[0].author == "robot"
    assert_nothing_private(hub.files("team/x"), quarry, token, "gpu-box-3")
    assert b'"worker":"[worker-1]"' in hub.files("team/x")["quarry/report.html"]
    stored = [path for path in quarry.home.rglob("*") if path.is_file()]
    assert not [path for path in stored if token.encode() in path.read_bytes()]

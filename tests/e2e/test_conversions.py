"""Conversions that are cut short, and recipes with several formats."""

import psutil
import pytest
from harness import Quarry, digests, finished_jobs, wait_for
from models import make_model
from tables import export, typed

from bench.judge import ROOT

BLOCKS = 24
OUTPUTS = {
    "gguf": typed("Q6_K", "model"),
    "mlc": typed("q8f32_1", "model", quantize={"method": "kquant"}),
}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    shapes = {"num_hidden_layers": BLOCKS, "hidden_size": 256, "intermediate_size": 2048}
    model = make_model(tmp_path_factory.mktemp("deep"), **shapes)
    # A block fits in the heap that the last one left, but the job that reads this does not.
    (model / "vocab.txt").write_text("word\n" * 10_000_000)
    return model


@pytest.fixture(scope="module", params=OUTPUTS)
def whole(deep, request, tmp_path_factory):
    quarry = Quarry(tmp_path_factory.mktemp("whole"))
    export(quarry, deep, OUTPUTS[request.param])
    return quarry


@pytest.mark.parametrize("fault", ["kill", "kernel", "memory"])
def test_a_conversion_goes_on_from_half_way(quarry, whole, fault):
    quarry.recipe = whole.recipe

    run = quarry.start("run", quarry.recipe, "--out", quarry.out, "--workers", 1, "--threads", 1)
    wait_for(lambda: len(finished_jobs(run.log.read_text())) > BLOCKS // 2)
    worker, child = run.children(recursive=True)
    if fault == "memory":
        child.rlimit(psutil.RLIMIT_DATA, (1 << 20, 1 << 20))
    # The kernel ends a process that is out of memory just so.
    for process in {"kill": [run, worker, child], "kernel": [child], "memory": []}[fault]:
        process.kill()
    run.wait()
    log = run.log.read_text()
    assert {"kill": "", "kernel": "died of SIGKILL", "memory": "ran out of memory"}[fault] in log
    done = finished_jobs(log) + quarry.run()["done"]
    assert len(done) == len(set(done))
    assert digests(quarry.out / "model") == digests(whole.out / "model")


def test_one_recipe_writes_every_format_from_two_tunings(quarry, tiny, text):
    quarry.recipe = ROOT / "recipes/every-format.yaml"
    settings = {
        "model": tiny,
        "calibration": f"{{data: {text}, samples: 8, tokens: 64}}",
        "eval.samples": 2,
    }
    words = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    shared = ["auto_round", "gptq", "awq", "compressed_tensors", "onnx", "gguf"]
    assert quarry.plan(*words)["tunings"] == [shared, ["mlc"]]
    assert "for " + ", ".join(shared) in quarry("plan", quarry.recipe, *words).stdout
    report = quarry.run(*words)
    assert len([job for job in report["done"] if job.startswith("tune block")]) == 2 * 3
    assert all(0 < output["eval"]["kl"] < 0.5 for output in report["outputs"])


def test_the_qwen15_recipe(quarry, text):
    model = make_model(quarry.folder / "model", "qwen2")
    (model / "chat_template.jinja").write_text("<|im_start|>")
    quarry.recipe = ROOT / "recipes/qwen1.5-4b-mlc-q8f32_1.yaml"
    report = quarry.run("--set", f"model={model}", "--set", f"eval={{data: {text}, samples: 2}}")
    assert report["outputs"][0]["eval"]["kl"] < 0.01

"""`quarry eval` and `quarry compare`, on Quarry's folders and on other tools'."""

import json
import shutil
import tempfile

import peers
import pytest
import torch
from harness import Quarry, edit_json
from models import make_model
from safetensors.torch import load_file, save_file
from scores import held_out, process_for, score_apart
from test_onnx_providers import builder

OUTPUTS = ["auto_round", "gptq", "awq", "compressed_tensors", "onnx", "gguf", "mlc"]


@pytest.fixture(scope="module")
def settings(text):
    return "--set", f"data={text}", "--set", "eval.samples=4", "--set", "tokens=64"


@pytest.fixture(scope="module")
def made(tiny, text, tmp_path_factory):
    quarry = Quarry(tmp_path_factory.mktemp("made"))
    recipe = {"model": tiny, "quantize": {"method": "rtn"}, "outputs": OUTPUTS}
    quarry.write(recipe | {"eval": {"data": text, "samples": 4, "tokens": 64}})
    quarry.report = quarry.run()
    return quarry


def evaluate(quarry, source, settings, *folders):
    report = json.loads(quarry("eval", *folders, "--source", source, *settings, "--json").stdout)
    return {output["name"]: output for output in report["outputs"]}


def test_every_format_scores_as_in_the_run_that_made_it(cluster, made, tiny, settings, tmp_path):
    quarry, secrets = cluster.quarry, tmp_path / "secrets"
    quarry("certify", "localhost", "--out", secrets)
    cluster.coordinator("--secrets", secrets)
    cluster.worker()
    quarry.env["QUARRY_TOKEN_FILE"] = str(secrets / "submitter.token")
    found = evaluate(quarry, tiny, settings, *(made.out / name for name in OUTPUTS))
    for output in made.report["outputs"]:
        own = found[output["name"]]
        assert own["format"] == output["format"] and own["eval"] == pytest.approx(output["eval"])


def test_a_folder_of_any_name_on_another_file_system(quarry, made, tiny, text):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as far:
        folder = shutil.copytree(made.out / "gptq", f"{far}/logs")
        scoring = {"data": text, "samples": 4, "tokens": 64}
        quarry.write({"model": tiny, "compare": [folder], "eval": scoring})
        (found,) = quarry.run()["outputs"]
    assert found["eval"] == pytest.approx(made.report["outputs"][1]["eval"])


def test_a_folder_that_auto_round_wrote_scores_as_in_transformers(quarry, tiny, settings, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in held_out(8, 64)))
    words = tiny, rows, tmp_path / "peer", "--iterations", "2", "--bits", "3", "--skip", "0.mlp"
    process_for("auto-round").submit(peers.benchmark_peer, *words).result(300)
    (config,) = (tmp_path / "peer").rglob("config.json")
    (found,) = evaluate(quarry, tiny, settings, config.parent).values()
    expected = score_apart(tiny, config.parent, held_out(4, 64, skipped=0))
    print(found["eval"], expected)
    assert found["eval"]["kl"] == pytest.approx(expected.kl, rel=0.02)


def test_activation_order_and_the_second_gptq_format(quarry, tiny, text, settings):
    quarry.write(
        {
            "model": tiny,
            "quantize": {"method": "rtn", "group_size": 32},
            "outputs": "gptq",
            "eval": False,
        }
    )
    quarry.run()
    plain = quarry.out / "gptq"
    ordered, second = (
        shutil.copytree(plain, quarry.folder / name) for name in ("ordered", "second")
    )
    tensors = load_file(plain / "model.safetensors")
    shuffled = {k: v[torch.randperm(len(v))] for k, v in tensors.items() if k.endswith("g_idx")}
    raised = {k: v + 0x11111111 for k, v in tensors.items() if k.endswith("qzeros")}
    config = json.loads((plain / "config.json").read_text())["quantization_config"]
    for folder, changed, keys in [
        (ordered, shuffled, {"desc_act": True}),
        (second, raised, {"checkpoint_format": "gptq_v2"}),
    ]:
        save_file(tensors | changed, folder / "model.safetensors", {"format": "pt"})
        edit_json(folder / "config.json", quantization_config=config | keys)
        edit_json(folder / "quantize_config.json", **keys)
    kl = {
        k: v["eval"]["kl"]
        for k, v in evaluate(quarry, tiny, settings, plain, ordered, second).items()
    }
    expected = score_apart(tiny, ordered, held_out(4, 64, skipped=0)).kl
    assert kl["second"] == kl["gptq"] < expected / 2
    assert kl["ordered"] == pytest.approx(expected, rel=0.02)


def test_a_graph_that_the_python_builder_wrote(quarry, own_model, settings):
    (own_model / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    for precision in ("fp32", "int4"):
        builder(own_model, quarry.folder / precision, "cpu", precision)
    found = evaluate(quarry, own_model, settings, "fp32", "int4")
    assert found["fp32"]["eval"]["kl"] < 1e-6 < found["int4"]["eval"]["kl"] < 0.5


def test_runs_and_folders_in_one_table(made, tiny, settings):
    (gguf,) = (made.out / "gguf").glob("*.gguf")
    words = "compare", made.report["run"], made.out, gguf, "--source", tiny
    rows = json.loads(made(*words, *settings, "--json").stdout)
    assert [row["name"] for row in rows] == [*OUTPUTS, *OUTPUTS, gguf.name]
    table = made(*words, *settings).stdout
    assert len(table.splitlines()) == 16 and f"{rows[0]['eval']['kl']:.4g} ± " in table
    assert "cannot be compared" in made(*words, *settings, "--set", "samples=2").stdout
    assert "max_kl" in made(*words, *settings, "--set", "gate.max_kl=1e-9", status=3).stderr
    assert "add --source" in made("compare", made.out / "awq", status=2).stderr


def test_reports_are_checked_before_they_are_compared(quarry):
    def report(name, perplexity=14.97499, questions=100):
        scores = {"kl": 0.1, "source_perplexity": perplexity}
        scores["tasks"] = {"piqa": {"accuracy": 0.5, "questions": questions}}
        output = {"name": name, "format": "gptq", "bytes": 1, "eval": scores}
        (quarry.folder / f"{name}.json").write_text(json.dumps({"outputs": [output]}))
        return f"{name}.json"

    assert "cannot be" not in quarry("compare", report("a"), report("b", 14.97501)).stdout
    assert "cannot be compared" in quarry("compare", "a.json", report("c", questions=50)).stdout
    (quarry.folder / "d.json").write_text('{"outputs": [1]}')
    assert "not a report" in quarry("compare", "d.json", status=2).stderr


def test_what_cannot_be_scored_is_refused(quarry, made, tiny, settings, tmp_path):
    def refusal(folder, source=tiny):
        return quarry("eval", folder, "--source", source, *settings, status=2).stderr

    assert "not a quantized model" in refusal(tiny)
    wider = make_model(tmp_path / "wider", intermediate_size=384)
    for name in ("gptq", "compressed_tensors", "gguf", "mlc", "onnx"):
        assert "cannot be scored as" in refusal(made.out / name, wider)
    cut = shutil.copytree(made.out / "gguf", tmp_path / "cut")
    (file,) = cut.glob("*.gguf")
    shutil.copy(file, cut / "other.gguf")
    assert "2 GGUF files" in refusal(cut)
    file.write_bytes(file.read_bytes()[:-5000])
    assert "cut short" in refusal(file)

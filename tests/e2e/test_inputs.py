"""Recipes and data in the forms that people give them."""

import json
import shutil

import pyarrow
import pyarrow.parquet
from harness import digests, with_mount
from models import make_model, tokenizer

from bench.judge import wikitext


def weights(quarry, data, *settings):
    quarry.run("--set", f"calibration.data={data}", "--set", "eval=false", *settings)
    return digests(quarry.out / "auto_round")["model.safetensors"]


def write_rows(path, key, values):
    path.write_text("".join(json.dumps({key: value}) + "\n" for value in values))
    return path


def test_text_gives_the_same_model_however_it_is_saved(quarry, recipe, text, tmp_path):
    quarry.write(recipe)
    expected = weights(quarry, text)
    windows = tmp_path / "wïn dows.txt"
    windows.write_text(wikitext("valid"), encoding="utf-8-sig", newline="\r\n")
    assert weights(quarry, windows) == expected

    ids = tokenizer("qwen").encode(text.read_text()).ids
    for size in (10, 64, 5000):
        rows = [ids[i : i + size] for i in range(0, len(ids), size)]
        assert weights(quarry, write_rows(tmp_path / "ids.jsonl", "input_ids", rows)) == expected
    padded = {"input_ids": [0, 0, *ids], "attention_mask": [0, 0] + [1] * len(ids)}
    (tmp_path / "padded.jsonl").write_text(json.dumps(padded))
    assert weights(quarry, "padded.jsonl") == expected


def test_a_copy_of_the_calibration_text_is_still_held_out(quarry, recipe, text, tmp_path):
    quarry.write(recipe)
    expected = quarry.run()["outputs"]
    (tmp_path / "copy.txt").write_text(text.read_text())
    assert quarry.run("--set", "eval.data=copy.txt")["outputs"] == expected


def test_a_setting_changes_only_its_own_key(quarry, tiny):
    shared = "calibration: &same {data: self, samples: 8}\neval: *same\noutputs: [auto_round]"
    quarry.recipe.write_text(f"model: {tiny}\n{shared}")
    settings = ["eval.samples=2", "outputs.0.name=mine", "quantize.skip=*.o_proj"]
    plan = quarry.plan(*(f"--set={setting}" for setting in settings))
    assert (plan["calibration"]["samples"], plan["eval"]["samples"]) == (8, 2)
    assert plan["outputs"][0]["name"] == "mine"
    assert plan["outputs"][0]["layers"][3]["scheme"] is None


def test_every_document_counts_in_jsonl_and_parquet(quarry, recipe, tmp_path):
    quarry.write(recipe)
    texts = ["A short one.", "", *wikitext("valid")[:20_000].split(" . ")]
    expected = weights(quarry, write_rows(tmp_path / "a.jsonl", "text", texts))
    table = pyarrow.table({"id": range(len(texts) + 1), "text": [None, *texts]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=7)
    assert weights(quarry, "a.parquet") == expected
    changed = write_rows(tmp_path / "b.jsonl", "text", ["A short two.", *texts[1:]])
    assert weights(quarry, changed) != expected


def test_a_long_and_a_short_sample_both_count(quarry, recipe, text, tmp_path):
    calibration = {"samples": 10, "tokens": 43}
    quarry.write(recipe | {"quantize": {"method": "gptq"}, "calibration": calibration})
    ids = tokenizer("qwen").encode(text.read_text()).ids
    long, short = ids[:400], ids[400:430]
    results = {
        weights(quarry, write_rows(tmp_path / "ids.jsonl", "input_ids", rows))
        for rows in ([long, short], [long[::-1], short], [long, short[::-1]])
    }
    assert len(results) == 3


def test_windows_begin_with_the_tokenizers_bos(quarry, recipe, own_model, text, tmp_path):
    tokenizer("llama3").save(str(own_model / "tokenizer.json"))
    quarry.write(recipe | {"model": own_model})
    ids = tokenizer("llama3").encode(text.read_text(), add_special_tokens=False).ids
    rows = [[1, *ids[i * 63 : (i + 1) * 63]] for i in range(16)]
    by_hand = write_rows(tmp_path / "ids.jsonl", "input_ids", rows)
    assert weights(quarry, text) == weights(quarry, by_hand)


def test_self_sampled_text_is_the_models_own(quarry, recipe):
    quarry.write(recipe | {"quantize": {"method": "rtn"}})
    foreign = quarry.run()["outputs"][0]["eval"]["source_perplexity"]
    own = quarry.run("--set", "eval={data: self, samples: 70}")["outputs"][0]["eval"]
    assert own["source_perplexity"] < 0.6 * foreign


def test_a_loosely_typed_recipe_gives_the_same_plan(quarry, recipe, text, tiny):
    quarry.write(recipe | {"quantize": {"scheme": "W8A16", "skip": ["*.o_proj"]}, "eval": False})
    expected = quarry.plan()
    quarry.env["HOME"] = str(text.parent)
    loose = f"""---
# comment
model: "{tiny}"

quantize: {{scheme: w8a16, skip: "*.o_proj", method: AUTO, symmetric: Yes, overrides: }}
calibration: {{data: ~/{text.name}, samples: "16", tokens: 64}}
outputs: auto_round
eval: off
"""
    for newline in ("\r\n", "\r"):
        quarry.recipe.write_text(loose, encoding="utf-8-sig", newline=newline)
        assert quarry.plan() == expected
    quarry.recipe.write_text(f"```yaml\n{loose}```\n")
    assert "lines of ```" in quarry.refusal(command="plan")
    quarry.recipe.write_text(loose.replace("model: ", "model:\u00a0"))
    assert "no-break spaces" in quarry.refusal(command="plan")


def test_the_plan_shows_each_decision(quarry, tmp_path):
    model = make_model(tmp_path / "model", hidden_size=192, num_attention_heads=6)
    rules = {
        "skip": ["*.down_proj", "lm_head", {"layers": "*.experts.*", "optional": True}],
        "overrides": [{"layers": "*.0.self_attn.q_proj", "scheme": "W8A16"}],
    }
    plain = {"format": "auto_round", "name": "plain", "quantize": {"skip": [], "overrides": []}}
    quarry.write({"model": "model", "quantize": rules, "outputs": ["auto_round", plain]})
    plan = quarry.plan()
    assert plan["model"] == str(model)
    assert plan["calibration"] == {"data": "self", "samples": 128, "tokens": 256}
    ruled, plain = ({x["name"]: x for x in output["layers"]} for output in plan["outputs"])
    assert {(x["scheme"], x["group_size"]) for x in plain.values()} == {("W4A16", 64)}
    assert ruled["model.layers.1.mlp.down_proj"]["scheme"] is None
    assert ruled["model.layers.0.self_attn.v_proj"]["scheme"] == "W8A16"
    assert ruled["model.layers.1.self_attn.v_proj"]["scheme"] == "W4A16"
    assert "fused, override *.0.self_attn.q_proj" in quarry("plan", quarry.recipe).stdout
    assert quarry.plan("--set", "outputs.1.quantize.method=rtn")["outputs"][1]["method"] == "rtn"
    assert not quarry.home.exists()


def test_effort_picks_defaults_that_other_keys_replace(quarry, recipe):
    quarry.write(recipe | {"quantize": {}})

    def planned(*settings):
        plan = quarry.plan(*(f"--set=quantize.{setting}" for setting in settings))
        return plan["outputs"][0] | {"notes": plan["notes"]}

    least, most = planned(), planned("effort=3")
    assert least == planned("effort=1")
    assert least["method"] == most["method"] == "refit"
    assert (least["iterations"], most["chain"]) == (0, "all")
    assert most["iterations"] > 0
    chosen = planned("effort=3", "iterations=7", "chain=1")
    assert (chosen["iterations"], chosen["chain"], chosen["notes"]) == (7, 1, [])
    ignored = planned("method=gptq", "effort=3", "iterations=7")
    assert ignored["iterations"] == 0
    assert any("'effort'" in note for note in ignored["notes"])
    assert planned("scheme=W2A16")["iterations"] > 0
    assert "'batch_size'" in planned("scheme=W2A16", "iterations=0", "batch_size=4")["notes"][0]
    no_steps = ["--set=quantize.method=autoround", "--set=quantize.iterations=0"]
    assert "above 0" in quarry.refusal(*no_steps, command="plan")
    assert "from 1 to 3" in quarry.refusal("--set=quantize.effort=4", command="plan")


def test_a_read_only_snapshot_of_links_without_optional_files(quarry, recipe, tiny, tmp_path):
    quarry.write(recipe)
    expected = weights(quarry, recipe["calibration"]["data"])
    cache = tmp_path / "mödels--org--a model"
    snapshot, blobs = cache / "snapshots/0123", cache / "blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for number, name in enumerate(["config.json", "model.safetensors", "tokenizer.json"]):
        shutil.copy(tiny / name, blobs / str(number))
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    (snapshot / "generation_config.json").symlink_to("../../blobs/never-fetched")
    quarry.under = with_mount('--bind -o ro "$0"', cache)
    quarry.env["QUARRY_HOME"] = str(tmp_path / "another hôme")
    quarry.write(recipe | {"model": f"{snapshot}/"})
    assert weights(quarry, recipe["calibration"]["data"]) == expected
    assert not any(path.is_symlink() for path in quarry.out.rglob("*"))

"""Data sets: which files are read, how much of them, and how sources are mixed."""

import gzip
import json
import math
import random
import shutil
import struct
from pathlib import Path

import datasets
import pytest
import torch
import yaml
from data import probe, stored_windows, windows, write_rows
from harness import Quarry, wait_for
from huggingface_hub import scan_cache_dir
from models import tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

from bench.judge import wikitext

PIECE = 1 << 20
LINES = [line for line in wikitext("valid").splitlines() if len(line) > 100]


def rows(texts, column="text"):
    return [{column: text} for text in texts]


def ids(texts):
    return [
        i for one in tokenizer("qwen").encode_batch([t + "\n\n" for t in texts]) for i in one.ids
    ]


def shuffled(count):
    """Lines that neither a dictionary nor a compressor makes much smaller."""
    source = random.Random(0)
    words = wikitext("valid").split()
    return [" ".join(source.choices(words, k=200)) for _ in range(count)]


def fetched(hub):
    """Bytes of data files, which are all asked for by range."""
    spans = [
        span.removeprefix("bytes=").split("-")
        for path, _, span in hub.requests
        if "/resolve/" in path and not path.endswith("README.md")
    ]
    return sum(int(last) + 1 - int(first) for first, last in spans)


@pytest.fixture
def scoring(tiny):
    """The quickest recipe that reads data."""
    sizes = {"samples": 3, "tokens": 64}
    return lambda data: {
        "model": tiny,
        "quantize": {"method": "rtn"},
        "eval": sizes | {"data": data},
    }


@pytest.fixture
def tuning(tiny):
    def make(data, samples=8, **held_out):
        return {
            "model": tiny,
            "quantize": {"method": "gptq", "skip": ["*.mlp.*"]},
            "calibration": {"data": data, "samples": samples, "tokens": 64},
            "eval": {"samples": 4} | held_out,
        }

    return make


def config(name, default=False, **splits):
    files = [{"split": split, "path": path} for split, path in splits.items()]
    return {"config_name": name, "data_files": files} | ({"default": True} if default else {})


def shards(split, count, folder="data", tail=""):
    return [f"{folder}/{split}-{i:05}-of-{count:05}{tail}.parquet" for i in range(count)]


# File names, and the card's configs. The first four are laid out as pile-10k, ultrachat_200k,
# wikitext and c4 are.
LAYOUTS = [
    ([*shards("train", 1, tail="-4746b8785c874cc7"), "dataset_infos.json"], None),
    (
        [*shards("train_sft", 3), *shards("test_sft", 1), *shards("train_gen", 2)],
        [config("default", **{s: f"data/{s}-*" for s in ("train_sft", "test_sft", "train_gen")})],
    ),
    (
        [n for c in ("w-2", "w-103") for s in ("train", "test") for n in shards(s, 2, c)],
        [config(c, train=f"{c}/train-*", test=f"{c}/test-*") for c in ("w-2", "w-103")],
    ),
    (
        [f"{c}/c4-{s}.0000{i}.json.gz" for c in ("en", "news") for s in "tv" for i in (1, 0)],
        [
            config("en", train="en/c4-t.*.json.gz", validation="en/c4-v.*.json.gz"),
            config("all", default=True, train=["news/c4-t.*", "en/c4-t.*"]),
        ],
    ),
    ([*shards("train_sft", 2), *shards("other", 1), "train.parquet"], None),
    (["a/train/0.jsonl", "training_2/1.jsonl", "x-dev/0.jsonl", "test.jsonl"], None),
    (["my_train.jsonl", "a/train2.jsonl", "retrain.jsonl", "val-1.jsonl", "contest.jsonl"], None),
    (["b.jsonl", "a/c.json", ".d/e.jsonl", "__MACOSX/f.jsonl", "notes.txt", "config.json"], None),
    (["a/train.jsonl", "a/test.jsonl", "b/x.jsonl"], [{"config_name": "a", "data_dir": "a"}]),
    (
        ["x/1.jsonl", "x/y/2.jsonl", "3.jsonl"],
        [
            {"config_name": "one", "data_files": "./x/*.jsonl"},
            {"config_name": "deep", "data_files": ["x/**/*.jsonl", "3.jsonl"]},
            {"config_name": "inner", "data_dir": "x", "data_files": "y/*"},
        ],
    ),
]


def card(configs):
    return f"---\n{yaml.safe_dump({'configs': configs})}---\n# Data\n" if configs else "# Data\n"


def test_files_are_found_as_the_datasets_library_finds_them(tmp_path):
    cases, expected = [], []
    for number, (names, configs) in enumerate(LAYOUTS):
        folder = tmp_path / f"set{number}"
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text("{}")
        (folder / "README.md").write_text(card(configs))
        layout = {"names": sorted([*names, "README.md"]), "card": card(configs)}
        for name in [None, *(own["config_name"] for own in configs or [])]:
            query = layout | {"config": name or ""}
            try:
                builder = datasets.load_dataset_builder(str(folder), name, cache_dir=tmp_path / "c")
            except ValueError as error:
                assert "Config name is missing" in str(error)
                cases.append(query)
                expected.append([own["config_name"] for own in configs])
                continue
            for split, files in builder.config.data_files.items():
                cases.append(query | {"split": str(split)})
                expected.append([str(Path(path).relative_to(folder)) for path in files])
    assert len(cases) > 25
    for case, found, files in zip(cases, probe("files", cases, tmp_path), expected, strict=True):
        if "split" in case:
            assert found == files, case
        else:
            assert all(word in found["error"] for word in ["several configs", *files])


def test_paths_and_choices(tmp_path):
    names = ["a/test.jsonl", "a/train.jsonl", "b/1.csv", "b/notes.txt", "c[1].txt"]
    chat = {"names": sorted(LAYOUTS[1][0]), "card": "\ufeff" + card(LAYOUTS[1][1])}
    chat["card"] = chat["card"].replace("\n", "\r\n")
    table = [
        ({"path": "a"}, ["a/train.jsonl"]),
        ({"path": "a/", "split": "test"}, ["a/test.jsonl"]),
        ({"path": "**/t*.jsonl"}, names[:2]),
        ({"path": "c[1].txt"}, ["c[1].txt"]),
        ({"path": "b"}, "only such as b/1.csv"),
        ({"path": "z*"}, "no file or folder that matches"),
        ({"path": "a/*", "split": "test"}, "remove 'split'"),
        ({"path": "a", "config": "a"}, "both a path and a 'config'"),
        ({"config": "a"}, "no config 'a'"),
        ({"card": "---\nconfigs: [{data_files: x}]\n---\n"}, "name the files"),
        ({"card": "---\nconfigs: [\n---\n"}, "name the files"),
        (chat, "several splits: test_sft, train_gen, train_sft"),
        (chat | {"split": "train-sft"}, "did you mean 'train_sft'"),
    ]
    found = probe("files", [{"names": names} | query for query, _ in table], tmp_path)
    for got, (query, wanted) in zip(found, table, strict=True):
        assert got == wanted if isinstance(wanted, list) else wanted in got["error"], query


def test_every_kind_of_file_gives_its_rows(quarry, scoring, tmp_path):
    odd = 'A "quoted" ], {bracket} and a backslash \\'
    names = ["a.jsonl.gz", "b.ndjson.zst", "c.json", "d.parquet", "e.jsonl"]
    texts = {name: [odd, *LINES[9 * i : 9 * i + 9]] for i, name in enumerate(names)}
    sources = [
        {"data": write_rows(tmp_path / n, rows(texts[n], "body")), "column": "body"} for n in names
    ]
    expected = [ids(own) for own in texts.values()]

    # Several gzip members, as parallel compressors write.
    whole = "\n".join(LINES[50:60])
    members = (gzip.compress(part.encode()) for part in ("\ufeff" + whole[:50], whole[50:]))
    (tmp_path / "f.txt.gz").write_bytes(b"".join(members))
    expected.append(tokenizer("qwen").encode(whole).ids)
    given = ids(LINES[60:70])
    padded = [{"input_ids": [0, *given], "attention_mask": [0] + [1] * len(given), "n": 1.5}]
    write_rows(tmp_path / "g.parquet", padded)
    expected.append(given)

    quarry.write(scoring([*sources, "f.txt.gz", "g.parquet"]))
    quarry.run("--set", "eval.samples=21")
    assert sorted(stored_windows(quarry)) == sorted(windows(own, 3, 64) for own in expected)


def sparse_model(folder, tiny):
    """Of over a billion weights, which are all zero and take no disk."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 15}
    settings = AutoConfig.for_model("llama", vocab_size=1024, dtype="bfloat16", **sizes)
    settings.architectures = ["LlamaForCausalLM"]
    settings.save_pretrained(folder)
    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(settings).state_dict()
    header, end = {}, 0
    for name, tensor in tensors.items():
        span = [end, end := end + 2 * math.prod(tensor.shape)]
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": span}
    with (folder / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
    shutil.copy(tiny / "tokenizer.json", folder)
    return folder


def test_a_large_model_needs_no_other_key(quarry, hub, tiny, tmp_path):
    texts = shuffled(12_000)
    table = [{"meta": {"pile_set_name": text[::-1]}, "text": text} for text in texts]
    path = write_rows(tmp_path / "pile" / LAYOUTS[0][0][0], table, compression="none")
    (tmp_path / "pile/README.md").write_text("---\nlicense: mit\n---\n")
    commit = hub.push("NeelNanda/pile-10k", tmp_path / "pile")
    quarry.write({"model": sparse_model(tmp_path / "large", tiny)})
    plan = quarry.plan()
    data = f"hf://datasets/NeelNanda/pile-10k@{commit}"
    assert plan["calibration"] == {"data": data, "samples": 128, "tokens": 2048}
    assert plan["eval"] == {"data": data, "samples": 32, "tokens": 2048}
    assert fetched(hub) == 0

    run = quarry.start("run", quarry.recipe, "--out", quarry.out)
    wait_for(lambda: "eval text: done" in run.log.read_text() or run.poll() is not None)
    assert run.poll() is None, run.log.read_text()
    run.kill()
    given = ids(texts[:1000])
    found = sorted(stored_windows(quarry), key=len)
    assert found == [windows(given, 32, 2048, first=128), windows(given, 128, 2048)]
    assert fetched(hub) <= 5 * PIECE < path.stat().st_size / 4


def test_a_stream_is_fetched_once_and_only_as_far_as_it_is_read(quarry, hub, scoring, tmp_path):
    texts = ["The first shard is short.", *shuffled(6000)]
    for number, own in enumerate([texts[:1], texts[1:], LINES]):
        write_rows(tmp_path / f"c4/en/c4-train.{number}.json.zst", rows(own))
    (tmp_path / "c4/README.md").write_text(card([config(c, train=f"{c}/*") for c in ("en", "de")]))
    assert (tmp_path / "c4/en/c4-train.1.json.zst").stat().st_size > 2 * PIECE
    commit = hub.push("org/c4", tmp_path / "c4")
    hub.token = quarry.env["HF_TOKEN"] = "hf_secret"
    quarry.write(scoring("hf://datasets/org/c4"))
    assert "several configs: de, en" in quarry.refusal(command="plan")

    quarry.write(scoring({"data": "hf://datasets/org/c4", "config": "en"}))
    assert quarry.plan()["eval"]["data"] == [
        {"data": f"hf://datasets/org/c4@{commit}", "config": "en"}
    ]
    hub.inject("download", 503, "drop")
    quarry.run()
    assert stored_windows(quarry) == [windows(ids(texts[:3]), 3, 64)]
    assert {span for path, _, span in hub.requests if "train.1" in path} == {f"bytes=0-{PIECE - 1}"}
    assert not any("train.2" in path for path, _, _ in hub.requests)
    assert not scan_cache_dir(tmp_path / "hf/hub").warnings

    hub.requests.clear()
    assert quarry.run()["jobs"]["executed"] == 0
    assert fetched(hub) == 0
    other = Quarry(tmp_path / "other")
    other.env = quarry.env | {"QUARRY_HOME": str(other.home), "HF_HUB_OFFLINE": "1"}
    other.write(scoring("hf://datasets/org/c4@main/en/*.json.zst"))
    hub.requests.clear()
    other.run()
    assert stored_windows(other) == stored_windows(quarry)
    assert "unset HF_HUB_OFFLINE" in other.refusal(
        "--set", "eval.data=hf://datasets/org/c4/en/*.2.*"
    )
    assert not hub.requests


def test_a_worker_reads_hub_data_without_the_hub(quarry, hub, cluster, scoring, tmp_path):
    write_rows(tmp_path / "set/train.parquet", rows(LINES[:20]))
    hub.push("org/set", tmp_path / "set")
    hub.token = "hf_secret"
    cluster.coordinator(HF_TOKEN="hf_secret")
    cluster.worker(HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "none"))
    hub.tamper = lambda body, start: body[::-1]
    cluster.submit(scoring("hf://datasets/org/set"))
    failed = cluster.until(lambda status: status["state"] == "failed")
    assert "does not match the digest" in failed["error"]
    hub.tamper = lambda body, start: body
    cluster.submit(scoring("hf://datasets/org/set"))
    cluster.finish()
    assert stored_windows(quarry) == [windows(ids(LINES[:20]), 3, 64)]
    assert not (tmp_path / "none").exists()


def test_weights_share_out_both_sections(quarry, tuning, tmp_path):
    first, second = LINES[:40], LINES[40:80]
    sources = [
        {"data": write_rows(tmp_path / "a.jsonl", rows(first)), "weight": 0.5},
        {"data": write_rows(tmp_path / "b.parquet", rows(second)), "weight": 0.3},
        {"data": "self", "weight": 0.2},
    ]
    quarry.write(tuning(sources, samples=11))
    quarry.run("--set", "eval.samples=6")
    found = stored_windows(quarry)
    for texts, calibration, held_out in [(first, 6, 3), (second, 3, 2)]:
        found.remove(windows(ids(texts), calibration, 64))
        found.remove(windows(ids(texts), held_out, 64, first=calibration))
    scored, tuned = sorted(found, key=len)
    assert (len(tuned), len(scored)) == (2, 1)
    assert scored[0] not in tuned


def test_eval_passes_over_rows_that_calibration_read_in_another_way(quarry, hub, tuning, tmp_path):
    table = [
        {"text": f"{i} {line}", "start": f"{i} {line[:40]}"} for i, line in enumerate(LINES[:99])
    ]
    write_rows(tmp_path / "set/train-0.parquet", table[:5])
    write_rows(tmp_path / "set/train-1.parquet", table[5:])
    hub.push("org/set", tmp_path / "set")
    read = next(n for n in range(99) if len(ids(row["start"] for row in table[:n])) >= 8 * 64)
    assert read > 5
    starts = {"data": "hf://datasets/org/set", "column": "start"}
    quarry.write(tuning(starts) | {"eval": {"data": "set/train-1.parquet", "samples": 4}})
    quarry.run()
    assert windows(ids(row["text"] for row in table[read:]), 4, 64) in stored_windows(quarry)


def test_a_text_recipe_keeps_its_jobs_when_the_chat_template_changes(quarry, scoring, own_model):
    path = write_rows(quarry.folder / "a.jsonl", rows(["No messages here.", *LINES[:9]]))
    quarry.write(scoring(path) | {"model": own_model})
    assert "tokenize eval text" in quarry.run()["done"]
    (own_model / "chat_template.jinja").write_text("{{ messages }}")
    assert "tokenize eval text" not in quarry.run()["done"]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (["a.jsonl", "a.jsonl"], "twice"),
        (["a.jsonl", {"data": "self", "weight": 1e-9}], "self gets none"),
        ({"data": "a.jsonl", "split": "train"}, "is one file"),
        ({"data": "self", "column": "text"}, "'self' takes no"),
        ({"data": "b.parquet", "column": "bdy"}, "no column 'bdy', only body"),
        ("hf://datasets/", "hf://datasets/OWNER/NAME[@REVISION]"),
        ("cut.jsonl.gz", "not a sound compressed file"),
        ("cut.json", "ends before its JSON array"),
        ("deep.jsonl", "nested over"),
    ],
)
def test_mistakes(quarry, tuning, tmp_path, data, words):
    write_rows(tmp_path / "a.jsonl", rows(LINES[:50]))
    write_rows(tmp_path / "b.parquet", rows(LINES[:50], "body"))
    (tmp_path / "cut.jsonl.gz").write_bytes(gzip.compress((tmp_path / "a.jsonl").read_bytes())[:99])
    (tmp_path / "cut.json").write_text('[{"text": "a"},' + " " * 999)
    (tmp_path / "deep.jsonl").write_text('{"a":' * 100_000)
    quarry.write(tuning(data))
    assert words in quarry.refusal()

"""Eval against lm-eval and transformers: tasks, drafts, errors, reuse and memory."""

import contextlib
import json
import math
import re
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from families import add_mtp, draft_logits, edit_tensors, make_variant
from harness import Quarry
from models import make_model, tokenizer
from safetensors.torch import load_file
from scores import held_out
from tables import make_runnable, typed
from transformers import PreTrainedTokenizerFast

from bench import judge, peer_lm_eval
from bench.shapes import write_ids

FLOAT = {"format": "onnx", "name": "float", "precision": "fp32"}
PIQA = {"goal": "Boil an egg", "sol1": "in water", "sol2": "in sand", "label": 0}


def write_rows(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def evaluate(quarry, model, text, outputs=("compressed_tensors",), **section):
    section = {"data": text, "samples": 2, "tokens": 64} | section
    quarry.write(
        {"model": model, "quantize": {"method": "rtn"}, "outputs": outputs, "eval": section}
    )
    report = quarry.run()
    return report | {output["name"]: output["eval"] for output in report["outputs"]}


def hellaswag_rows(count):
    """Its layout, with the tags, capitals and spaces that lm-eval tidies."""
    return [
        {
            "activity_label": " Über [step] cooking",
            "ctx_a": f"[header] {row['goal']}  [title] Begin [a\nb].",
            "ctx_b": ["", "éCLAIR Man", "then [substeps]"][i % 3],
            "endings": [row["sol1"], f"[step] {row['sol2']}\u00a0", "Grüße, 你好", row["goal"]],
            "label": str(i % 4),
        }
        for i, row in enumerate(peer_lm_eval.hub_rows("piqa")[:count])
    ]


def relabel(task, row, choice):
    if task == "arc_easy":
        return row | {"answerKey": row["choices"]["label"][choice]}
    return row | {"label": type(row["label"])(choice)}


def ask_lm_eval(model, folder, task, rows):
    own = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), eos_token="<s>")
    return peer_lm_eval.answer(model, own, task, rows, batch=16)


@pytest.mark.parametrize(
    ("variant", "style"),
    [("llama", "llama2"), ("qwen3_5_moe_text", "qwen"), ("gemma3_text", "gemma")],
)
def test_every_choice_is_the_one_that_lm_eval_makes(quarry, text, variant, style):
    # Some prompts are longer than the context.
    folder = make_variant(quarry.folder / "model", variant, max_position_embeddings=96)
    tokenizer(style).save(str(folder / "tokenizer.json"))
    model = judge.load(folder)
    short = [r for r in peer_lm_eval.hub_rows("piqa") if len(r["sol1"] + r["sol2"]) < 160]
    arc = peer_lm_eval.hub_rows("arc_easy")[:30]
    arc[0]["choices"] = {"text": ["a", "a b", "b"], "label": ["1", "2", "3"]}
    arc[0]["answerKey"] = "2"
    hellaswag = [row for row in hellaswag_rows(40) if len("".join(row["endings"])) < 180]

    # The right answers are made those that lm-eval chose, so any other lowers the score.
    tasks = []
    for task, rows in (("arc_easy", arc), ("piqa", short[:40]), ("hellaswag", hellaswag)):
        answers = ask_lm_eval(model, folder, task, rows)
        for score, suffix in (("accuracy", "jsonl"), ("accuracy_norm", "parquet")):
            labelled = []
            for row, answer in zip(rows, answers, strict=True):
                values = np.array(answer["likelihoods"])
                values /= answer["lengths"] if score == "accuracy_norm" else 1
                if np.diff(np.sort(values))[-1] > 1e-3 * abs(values.max()):
                    labelled.append(relabel(task, row, int(values.argmax())))
            assert len(labelled) >= 15
            tasks.append(write_rows(quarry.folder / f"{task}-{score}.{suffix}", labelled))
    found = evaluate(quarry, folder, text, tasks=tasks)["compressed_tensors"]["tasks"]
    assert len(found) == 6
    assert {name: own["source_" + name.split("-")[1]] for name, own in found.items()} == (
        dict.fromkeys(found, 1)
    )


def test_the_shared_files_score_as_in_lm_eval_and_the_source_is_scored_once(quarry, tiny, text):
    files = peer_lm_eval.FILES
    tasks = [{"data": files["arc_easy"], "limit": 140}, {"data": files["piqa"], "limit": 20}]
    report = evaluate(quarry, tiny, text, tasks=tasks)
    assert "score the answers of the source on arc_easy, part 2/2" in report["done"]
    models = [judge.load(tiny), judge.load(quarry.out / "compressed_tensors")]
    for name, found in report["compressed_tensors"]["tasks"].items():
        rows = peer_lm_eval.hub_rows(name)[: {"arc_easy": 140, "piqa": 20}[name]]
        source, own = (ask_lm_eval(model, tiny, name, rows) for model in models)
        chosen = [np.array([np.argmax(a["likelihoods"]) for a in side]) for side in (source, own)]
        expected = {
            "accuracy": [a["acc"] for a in own],
            "accuracy_norm": [a["acc_norm"] for a in own],
            "source_accuracy": [a["acc"] for a in source],
            "source_accuracy_norm": [a["acc_norm"] for a in source],
            "flips": chosen[0] != chosen[1],
        }
        assert found["questions"] == len(rows)
        for score, values in expected.items():
            assert found[score] == pytest.approx(np.mean(values))
            assert found[score + "_stderr"] == pytest.approx(standard_error(values))
    assert report["compressed_tensors"]["tasks"]["arc_easy"]["flips"] > 0

    again = quarry.run("--set", "quantize.scheme=W8A16")["done"]
    assert "score the answers of compressed_tensors on piqa" in again
    assert not [job for job in again if "the source" in job or job.startswith("tokenize")]


def standard_error(values):
    return np.std(values, ddof=1) / math.sqrt(len(values))


def test_text_scores_and_their_errors_are_those_of_transformers(quarry, text):
    # Wide and long enough for integer products, and in two parts.
    shape = {"hidden_size": 512, "num_hidden_layers": 2, "max_position_embeddings": 400}
    model = make_model(quarry.folder / "model", **shape)
    found = evaluate(quarry, model, text, samples=36, tokens=400)["compressed_tensors"]
    windows = held_out(36, 400, skipped=0)
    source, own = (
        torch.stack(list(judge.predict(folder, windows)))
        for folder in (model, quarry.out / "compressed_tensors")
    )
    kl = torch.linalg.vecdot(source.exp(), source - own).numpy()
    top1 = (source.argmax(-1) == own.argmax(-1)).numpy()
    for name, values in (("kl", kl), ("top1", top1)):
        assert found[name] == pytest.approx(values.mean(), rel=2e-3)
        assert found[name + "_stderr"] == pytest.approx(standard_error(values.mean(1)), rel=0.03)
    for name, logs in (("perplexity", own), ("source_perplexity", source)):
        nats = -logs[:, :-1].gather(2, torch.tensor(windows)[:, 1:, None]).mean((1, 2)).numpy()
        assert found[name] == pytest.approx(math.exp(nats.mean()), rel=1e-4)
        assert found[name + "_stderr"] == pytest.approx(
            found[name] * standard_error(nats), rel=1e-2
        )
    assert found["kl_p99"] == pytest.approx(np.quantile(kl, 0.99), rel=3e-3)
    draws = np.random.default_rng(0).integers(36, size=(300, 36))
    spread = np.std([np.quantile(kl[draw], 0.99) for draw in draws])
    assert found["kl_p99_stderr"] == pytest.approx(spread, rel=0.35)


def test_every_format_answers_questions_and_drafts(quarry, text):
    folder = add_mtp(make_runnable(quarry.folder / "model", "qwen3_5_text", initializer_range=0.03))
    # A head that passes on the next token's embedding drafts well for a model that repeats it.
    join = torch.cat([0.2 * torch.eye(128), 0.1 * torch.eye(128)], 1).bfloat16()
    edit_tensors(folder, lambda tensors: tensors.update({"mtp.fc.weight": join}))
    checkpoints = ["auto_round", "gptq", "awq", "compressed_tensors"]
    outputs = [*checkpoints, FLOAT, "onnx", typed("F32"), typed("Q4_0"), typed("q4f16_1")]
    task = {"data": peer_lm_eval.FILES["piqa"], "limit": 40}
    report = evaluate(quarry, folder, text, outputs, samples=4, tasks=[task])

    model = judge.load(folder)
    ids = torch.tensor(held_out(4, 64, skipped=0))

    def acceptance(body, mtp):
        with torch.inference_mode():
            wanted = body(ids).logits[:, 1:].argmax(-1)
        return (draft_logits(body, folder, mtp, ids).argmax(-1) == wanted).float().mean(1).numpy()

    mtp = {k: v for k, v in load_file(folder / "model.safetensors").items() if "mtp." in k}
    expected = acceptance(model, mtp)
    assert 0.1 < expected.mean() < 0.9
    for name in ("float", "F32"):
        for score in ("draft_acceptance", "source_draft_acceptance"):
            assert report[name][score] == pytest.approx(expected.mean(), abs=0.005)
            assert report[name][score + "_stderr"] == pytest.approx(
                standard_error(expected), abs=0.005
            )
        assert report[name]["tasks"]["piqa"]["flips"] == 0
    for name in (*checkpoints, "onnx", "Q4_0"):
        assert report[name]["draft_acceptance"] == pytest.approx(expected.mean(), abs=0.1)
    assert len({report[name]["draft_acceptance"] for name in (*checkpoints, "Q4_0", "F32")}) > 1
    assert "draft_acceptance" not in report["q4f16_1"]
    unchecked = "--set=outputs=mlc", "--set=eval.gate.min_draft_acceptance=0.9"
    assert "an output with the MTP head" in quarry.refusal(*unchecked, command="plan")
    for output in report["outputs"]:
        assert output["eval"]["tasks"]["piqa"]["questions"] == 40
        assert output["eval"]["tasks"]["piqa"]["flips"] < 0.2


def test_the_passage_is_scored_as_transformers_scores_it(quarry, text):
    """The passage has no other way out of the program than its source file."""
    source = (judge.ROOT / "stages/questions/passage.cc").read_text()
    lines = source.split("kPassage =\n")[1].split(";\n")[0].splitlines()
    folder = make_model(quarry.folder / "model", max_position_embeddings=200)
    tokenizer("llama3").save(str(folder / "tokenizer.json"))
    ids = tokenizer("llama3").encode("".join(map(json.loads, lines))).ids[:200]
    (logs,) = judge.predict(folder, [ids])
    expected = math.exp(-logs[:-1].gather(1, torch.tensor(ids)[1:, None]).mean())
    report = evaluate(quarry, folder, text, gate={"max_source_perplexity": 1e9})
    assert report["compressed_tensors"]["passage_perplexity"] == pytest.approx(expected, rel=2e-4)


def test_files_as_people_save_them_and_parts_without_questions(quarry, tiny, text):
    rows = peer_lm_eval.hub_rows("piqa")[:5]
    clean = write_rows(quarry.folder / "clean.jsonl", rows)
    # Their size makes the plan expect hundreds of questions.
    bare = [json.dumps(row | {"label": None, "id": "x" * 100_000}) for row in rows]
    for name, lines in (("saved.jsonl", bare), ("saved-labels.lst", [r["label"] for r in rows])):
        (quarry.folder / name).write_text("\ufeff" + "".join(f"{line}\r\n\r\n" for line in lines))
    report = evaluate(quarry, tiny, text, tasks=[clean, "saved.jsonl"])
    assert "score the answers of the source on saved, part 11/11" in report["done"]
    assert report["compressed_tensors"]["tasks"]["saved"]["questions"] == 5
    assert len({json.dumps(own) for own in report["compressed_tensors"]["tasks"].values()}) == 1


ARC = {"question": "Why?", "choices": {"text": ["a", "b"], "label": ["A", "B"]}, "answerKey": "A"}
QUERY = {"query": "The sky is", "choices": ["blue", "wet"], "gold": 0}


@pytest.mark.parametrize(
    ("rows", "labels", "words"),
    [
        ([], None, "bad.jsonl has no questions"),
        ([PIQA, {"text": "x"}], None, "bad.jsonl, line 2 is no multiple-choice question"),
        ([PIQA, PIQA | {"sol2": 3}], None, "bad.jsonl, line 2: 'sol2' must be text"),
        ([PIQA | {"label": None}], None, "bad.jsonl, line 1 has no 'label'"),
        ([PIQA | {"label": -1}], None, "from 0 to 1; use a split that has answers"),
        ([PIQA | {"sol1": "z " * 300}], None, "line 1: choice 1 has"),
        ([ARC | {"answerKey": "C"}], None, "line 1: the answer is 'C', but must be one of A, B"),
        ([QUERY | {"choices": ["a"]}], None, "'choices' must be a list of 2 to 256 texts"),
        ([QUERY | {"query": " "}], None, "line 1: the question is empty"),
        ([PIQA, PIQA], "0\n", "bad.jsonl, line 2 has no answer: bad-labels.lst has only 1"),
        ([PIQA], "0\n1\n", "bad-labels.lst, line 2 has no question"),
        ([PIQA, PIQA], "0\n\n2\n", "bad-labels.lst, line 3: the answer is '2'"),
    ],
)
def test_a_bad_task_is_refused_before_tuning(quarry, recipe, rows, labels, words):
    if labels:
        (quarry.folder / "bad-labels.lst").write_text(labels)
    file = write_rows(quarry.folder / "bad.jsonl", rows)
    quarry.write(recipe | {"eval": {"samples": 2, "tasks": [file]}})
    assert words in quarry.refusal()


def test_tasks_need_names_of_their_own(quarry, recipe):
    file = write_rows(quarry.folder / "easy.jsonl", [PIQA])
    quarry.write(recipe | {"eval": {"tasks": [file, file]}})
    assert "two tasks are named 'easy'" in quarry.refusal(command="plan")


def high_water(process):
    """The kernel's own record, for the largest of the processes. Samples would miss short peaks,
    and a share of the libraries would depend on what else runs."""
    peak = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):
            for own in [process, *process.children(recursive=True)]:
                status = Path(f"/proc/{own.pid}/status").read_text()
                peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
        time.sleep(0.1)
    assert process.returncode == 0, process.log.read_text()
    return 1024 * peak


def peak_bytes(folder, output, tokens=2048, **shapes):
    folder.mkdir()
    sizes = {"max_position_embeddings": tokens, "tie_word_embeddings": True} | shapes
    recipe = {
        "model": make_model(folder / "model", **sizes),
        "quantize": {"method": "rtn"},
        "outputs": [output],
        "eval": {"data": write_ids(folder / "ids.jsonl", 1, tokens, 1000), "samples": 1},
    }
    recipe["eval"]["tokens"] = tokens
    # A job that asked for more would fail, or leave a note.
    quarry = Quarry(folder)
    quarry.write(recipe)
    peak = high_water(
        quarry.start("run", quarry.recipe, "--out", quarry.out, "--memory=900MB", "--threads=2")
    )
    report = json.loads((folder / "out/report.json").read_text())
    assert not [note for note in report["notes"] if "memory" in note]
    assert report["outputs"][0]["eval"]["scored"] == ("graph" if output == "onnx" else "weights")
    print(output, shapes, peak)
    return peak


@pytest.mark.parametrize("output", ["auto_round", "onnx"])
def test_no_windows_logits_are_held_whole(tmp_path, output):
    logits = 2048 * 248_320 * 4
    shapes = {"vocab_size": 248_320, "hidden_size": 64, "num_hidden_layers": 1}
    assert peak_bytes(tmp_path / "wide", output, **shapes) < logits / 4


def test_memory_is_level_with_depth(tmp_path):
    shapes = {"vocab_size": 248_320, "hidden_size": 64, "intermediate_size": 4096}
    peaks = [
        peak_bytes(tmp_path / str(blocks), "auto_round", num_hidden_layers=blocks, **shapes)
        for blocks in (2, 32)
    ]
    # The further blocks hold 96 MB in fp32.
    assert peaks[1] < peaks[0] + 25e6

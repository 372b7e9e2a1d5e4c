"""Answers multiple-choice questions with lm-eval's own tasks, on given rows. Tests use it too."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks._yaml_loader import load_yaml

from bench.judge import DATA

Row = dict[str, Any]

FILES = {"arc_easy": DATA / "arc/arc_easy.jsonl", "piqa": DATA / "piqa/valid.jsonl"}

datasets.disable_progress_bars()


def hub_rows(task: str) -> list[Row]:
    """The questions of FILES, laid out as on the Hub."""
    rows = [json.loads(line) for line in FILES[task].read_text().splitlines()]
    if task == "piqa":
        labels = (DATA / "piqa/valid-labels.lst").read_text().split()
        return [row | {"label": int(label)} for row, label in zip(rows, labels, strict=True)]
    return [
        {
            "question": row["query"].removeprefix("Question: "),
            "choices": {"text": row["choices"], "label": list("ABCD")},
            "answerKey": "ABCD"[row["gold"]],
        }
        for row in rows
    ]


def answer(model: Any, tokenizer: Any, task: str, rows: Sequence[Row], batch: int) -> list[Row]:
    """For each row, its `acc`, `acc_norm`, and its choices' `likelihoods` and `lengths`."""
    (file,) = Path(lm_eval.tasks.__file__).parent.glob(f"*/{task}.yaml")
    data = datasets.DatasetDict(test=datasets.Dataset.from_list(list(rows)))
    splits = {"training_split": None, "validation_split": None, "test_split": "test"}
    own = ConfigurableTask(
        config=load_yaml(file) | splits | {"custom_dataset": lambda **_: data, "num_fewshot": 0}
    )
    runner = HFLM(model, backend="causal", tokenizer=tokenizer, batch_size=batch)
    samples = evaluate(runner, {"tasks": {task: own}}, bootstrap_iters=0)["samples"][task]
    return [
        {
            "acc": sample["acc"],
            "acc_norm": sample["acc_norm"],
            "likelihoods": [response[0] for response in sample["filtered_resps"]],
            "lengths": [len(choice) for choice in own.doc_to_choice(sample["doc"])],
        }
        for sample in samples
    ]

"""The manual's recipes, with tiny stand-ins for the models and data that they name."""

import json
import re
import shutil

import pytest
import yaml
from data import write_rows
from families import add_mtp
from manual import PAGES, yaml_examples
from tables import make_runnable

from bench import peer_lm_eval
from bench.judge import ROOT, SMOLLM2, smollm2, wikitext


@pytest.fixture
def world(hub, quarry, tmp_path):
    """Everything that the manual names, on the Hub and beside the recipe."""
    for name, variant in {
        SMOLLM2: "llama",
        "Qwen/Qwen1.5-4B-Chat": "qwen2",
        "Qwen/Qwen3-4B": "qwen3",
        "Qwen/Qwen3.5-4B": "qwen3_5",
        "Qwen/Qwen3.6-27B": "qwen3_5",
        "Qwen/Qwen3.6-35B-A3B": "qwen3_5_moe",
    }.items():
        model = make_runnable(tmp_path / "hub" / name, variant, max_position_embeddings=2048)
        if variant.startswith("qwen3_5"):
            add_mtp(model)
        template = json.loads((smollm2() / "tokenizer_config.json").read_text())["chat_template"]
        (model / "chat_template.jinja").write_text(template)
        hub.push(name, model)

    lines = [line for line in wikitext("valid").splitlines() if len(line) > 100]
    chats = [{"messages": [{"role": "user", "content": line}]} for line in lines]
    for name, config, split, rows in [
        ("allenai/c4", "en", "train", [{"text": line} for line in lines]),
        ("HuggingFaceH4/ultrachat_200k", "default", "train_sft", chats),
        ("allenai/ai2_arc", "ARC-Challenge", "test", peer_lm_eval.hub_rows("arc_easy")[:50]),
    ]:
        folder = write_rows(tmp_path / "hub" / name / "rows.parquet", rows).parent
        files = [{"split": split, "path": "rows.parquet"}]
        card = yaml.safe_dump({"configs": [{"config_name": config, "data_files": files}]})
        (folder / "README.md").write_text(f"---\n{card}---\n")
        hub.push(name, folder, dataset=True)
    write_rows(tmp_path / "code.parquet", [{"content": line} for line in lines])
    (tmp_path / "wiki.test.txt").write_text(wikitext("test"))
    shutil.copy(peer_lm_eval.FILES["arc_easy"], tmp_path)
    shutil.copytree(peer_lm_eval.FILES["piqa"].parent, tmp_path / "piqa")
    quarry.env["HF_TOKEN"] = hub.add_user(orgs={"my-org": "write"})


def test_every_recipe_is_planned(quarry, world):
    others = {"sources", "credentials"}
    recipes = {name: one for name, one in yaml_examples().items() if not one.keys() & others}
    assert len(recipes) > 15
    for name, recipe in recipes.items():
        quarry.write({"model": SMOLLM2} | recipe)
        assert len(quarry.plan()["outputs"]) == len(recipe.get("outputs", [1])), name


def test_every_link_leads_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in slugs, (page.name, file, anchor)

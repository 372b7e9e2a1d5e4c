"""What a new user meets first: the installed program, its help and its starter recipe."""

import json
import os
import pty
import re
import shlex
import subprocess

import jsonschema
import pytest
import yaml
from harness import QUARRY, hiding
from manual import yaml_examples

from bench.judge import ROOT


def commands(quarry, *words):
    """Every command's words and help, from this one down."""
    text = quarry(*words, "--help").stdout
    yield words, text
    listed = text.partition("SUBCOMMANDS:")[2].partition("Examples:")[0]
    for name in re.findall(r"^  (\w+)", listed, re.MULTILINE):
        yield from commands(quarry, *words, name)


def test_an_installed_program_needs_nothing_of_the_checkout(quarry, recipe, tmp_path):
    prefix = tmp_path / "préfixe with spaces"
    subprocess.run(["cmake", "--install", ROOT / "build", "--prefix", prefix], check=True)
    assert not [p for p in prefix.rglob("*") if not p.resolve().is_relative_to(prefix)]
    quarry.program = prefix / "bin/quarry"
    quarry.under = hiding(ROOT)
    quarry.write(recipe | {"quantize": {}, "outputs": ["auto_round", "onnx"]})
    packed, graph = quarry.run()["outputs"]
    assert 0 < packed["eval"]["kl"] < 1
    assert graph["eval"]["scored"] == "graph"
    assert (prefix / "share/quarry/recipes/quickstart.yaml").is_file()


def test_no_library_is_taken_from_the_current_folder(quarry, recipe):
    for name in ("libc10.so", "libstdc++.so.6", "libonnxruntime.so"):
        (quarry.folder / name).write_text("not a library")
    quarry.write(recipe | {"quantize": {"method": "rtn"}, "outputs": ["onnx"]})
    assert quarry.run(timeout=60)["state"] == "done"


def test_the_starter_recipe_is_the_default_and_its_comments_work(quarry, tiny, tmp_path):
    (tmp_path / "a: #model").symlink_to(tiny)
    assert quarry("init", "a: #model").stdout == "recipe.yaml\n"
    starter, plan = quarry.recipe.read_text(), quarry.plan()
    assert "exists already" in quarry("init", tiny, status=2).stderr
    assert quarry.recipe.read_text() == starter
    assert "not a folder" in quarry("init", "./none", "--out", "b.yaml", status=2).stderr
    assert not (tmp_path / "b.yaml").exists()

    quarry.write({"model": "a: #model"})
    assert quarry.plan() == plan
    quarry.recipe.write_text(re.sub(r"^( *)# ", r"\1", starter, flags=re.MULTILINE))
    outputs = quarry.plan("--set", f"model={tiny}")["outputs"]
    assert [output["format"] for output in outputs] == ["auto_round", "gguf"]


def test_the_schema_takes_what_the_program_takes(quarry, tiny):
    schema = json.loads(quarry("schema").stdout)
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    keys = schema["properties"].keys()
    recipes = [one for one in yaml_examples().values() if one.keys() & keys]
    assert len(recipes) > 10
    for one in recipes:
        validator.validate({"model": "a/b"} | one)

    for text, valid in {
        "{outputs: gguf, eval: false, quantize: {chain: all, skip: '*.o_proj', overrides: }}": True,
        "{calibration: {data: [{data: self, weight: 0.5}]}, publish: a/b}": True,
        "quantise: {}": False,
        "quantize: {chain: 0}": False,
        "calibration: {gate: {}}": False,
        "eval: {gate: {min_top1: 85}}": False,
        "outputs: [{name: a}]": False,
    }.items():
        recipe = {"model": str(tiny)} | yaml.safe_load(text)
        quarry.write(recipe)
        assert validator.is_valid(recipe) == valid, text
        quarry("plan", quarry.recipe, status=0 if valid else 2)


def test_the_examples_in_the_help_use_real_options(quarry):
    helps = dict(commands(quarry))
    assert {("run",), ("watch", "add")} < helps.keys()
    examples = re.findall(r"^  quarry (.*)", "".join(helps.values()), re.MULTILINE)
    assert len(examples) > 15
    for words in map(shlex.split, examples):
        text = helps.get(tuple(words[:2])) or helps[words[0],]
        options = re.findall(r"--[\w-]+", text.partition("Examples:")[0])
        assert {word for word in words if word.startswith("--")} <= set(options), words
    assert re.fullmatch(r"quarry \d+\.\d+\.\d+\n", quarry("--version").stdout)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("quarry re", ["restore", "resume"]),
        ("quarry run recipe.yaml --wo", ["--workers"]),
        ("quarry watch n", ["now"]),
        ("quarry watch now --d", ["--dry-run"]),
        ("quarry run rec", []),
    ],
)
def test_completion(quarry, line, expected):
    def offered(shell, code):
        script = code.replace("SCRIPT", quarry("completion", shell).stdout)
        done = subprocess.run([shell, "-c", script], cwd=quarry.folder, capture_output=True)
        assert not done.stderr
        return sorted(done.stdout.decode().split())

    typed = f"SCRIPT COMP_WORDS=({line}); COMP_CWORD={line.count(' ')}"
    assert offered("bash", f'{typed}; _quarry; echo "${{COMPREPLY[@]}}"') == expected
    # zsh itself drops those that do not fit.
    words = offered("zsh", f"autoload compinit; compinit -uD; {typed}; compgen -F _quarry")
    assert [word for word in words if word.startswith(line.split()[-1])] == expected
    assert offered("fish", f"SCRIPT complete --do-complete '{line}'") == expected


def test_a_terminal_gets_no_colours(quarry, recipe):
    quarry.write(recipe | {"quantize": {"method": "rtn"}})
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        ["sh", "-c", '"$0" run --help && "$0" run recipe.yaml && "$0" run none.yaml', QUARRY],
        env=quarry.env | {"TERM": "xterm-256color", "NO_COLOR": "1"},
        cwd=quarry.folder,
        stdout=terminal,
        stderr=terminal,
    )
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as output, pytest.raises(OSError):
        while True:
            shown += output.read(4096)
    assert process.wait() == 2
    assert b"auto_round" in shown
    assert not re.search(rb"\x1b\[[\d;]*m", shown)

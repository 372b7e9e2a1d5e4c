"""Chats, against transformers' rendering of the same templates."""

import json
import shutil

import jinja2
import pytest
from data import probe, stored_windows, windows, write_rows
from models import MIXED, make_model, tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from bench import judge


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]
    return [{"role": "system", "content": system}] * (system is not None) + turns


ARGUMENTS = {"city": "Zürich <'&\">", "days": [1, 2.5, 1e-7, True, None], "more": {}}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": ARGUMENTS}}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "F", "parameters": PARAMETERS}}
]
USE = [
    *chat("Rain?"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "f", "tool_call_id": "abcdefghi", "content": "yes"},
    {"role": "assistant", "content": "Yes."},
]
# Messages and tools.
CHATS = [
    (chat("Hi"), None),
    (chat("Hi", "Hello", system="Be brief."), None),
    (chat(" \u2003a\n", "\x1f b\u00a0\n\n", "", "c", system=" "), None),
    (chat("1", "<think>\nso\n</think>\n\ntwo", "3", "<think>\nthus\n</think>\n\nfour"), None),
    (chat(*MIXED[2:8]), None),
    (chat("{{ 1 }}", "{% if %}"), None),
    (chat("a") + chat("b"), None),
    (chat([{"type": "text", "text": "In parts"}], "So."), None),
    (USE, None),
    (USE, TOOLS),
]

SPACING = [
    "a\n  {% if true %}\n  b  {% endif %}  \n\t{# x #}\n {{ 1 }}\n{%+ if 1 +%}\nc{% endif %}\n\n",
    "a \r\n {%- if true -%} \n b \r {{- ' c ' -}} \n {#- x -#} d {%- endif %}\r\n{ e }{",
]
# Each line shows one part of the language.
SNIPPETS = r"""
{{ 'a\n\t\u00e9\x41\q\'' "b" }} {{ {'k': {'}}': (1,)}} }} {{ (1, 'it\'s', none, 2.0) }}
{{ messages }} {{ tools }} {{ documents }} {{ add_generation_prompt }} {{ bos_token }}{{ other }}
{{ -7 // 2 }} {{ -7 % 3 }} {{ 7 / 2 }} {{ 1 + 2 * 3 }} {{ 'a' ~ 1 + 'b' * 2 }} {{ [1] + [2] }}
{{ 1 < 2 < 2 }} {{ 'a' >= 'B' }} {{ 1 == 1.0 == true }} {{ not 1 in [1] }} {{ 'x' not in {'x': 1} }}
{{ 0 or '' or 'x' }} {{ 1 and [] }} {{ 'a' if 0 }} {{ 'a' if 0 else 'b' if 0 else 'c' }}
{{ messages[-1].role }} {{ messages.0['role'] }} {{ messages[99] is defined }} {{ none.a }}
{% set s = 'héllo' %}{{ s[1] }} {{ s[::-1] }} {{ s[-3:99] }} {{ s[3:0:-2] }} {{ s | length }}
{% for m in messages %}{{ m.content | trim }}|{{ m.content | string | length }};{% endfor %}
{% for m in messages %}{{ m.content.split() }}{{ m.content.split('\n', 1) }}{% endfor %}
{% for m in messages %}{{ m.content.lstrip('<\n').rstrip().replace('a', 'ü', 2) }}{% endfor %}
{{ 'ab'.startswith(('x', 'a')) }} {{ 'ab'.endswith('a') }} {{ '-'.join('abc') }} {{ 'aB' | capitalize }}
{% for m in messages %}{{ loop.index }}{{ loop.revindex0 }}{{ loop.last }}{{ loop.previtem is defined }}{% endfor %}
{% for m in messages if m.role != 'user' %}{{ loop.length }}{{ loop.cycle('a', 'b') }}{% else %}none{% endfor %}
{% for i in range(9, 0, -2) %}{% if i == 7 %}{% continue %}{% elif i < 3 %}{% break %}{% endif %}{{ i }}{% endfor %}
{% set x = 1 %}{% for i in 'ab' %}{{ x }}{% set x = 2 %}{{ x }}{% endfor %}{{ x }}
{% set n = namespace(a=0) %}{% for m in messages %}{% set n.a = n.a + 1 %}{% endfor %}{{ n.a }}
{% set a, b = 'xy' %}{% set c %} {{ b }}{{ a }} {% endset %}{{ c | upper }}
{% macro f(n, s='.') %}{{ n ~ s }}{{ f(n - 1, s=s) if n }}{% endmacro %}{{ f(2) }}{{ f(1, '!') | length }}
{% for k, v in messages[0].items() %}{{ k }}={{ v }}{% endfor %}{{ messages[0].get('x', 3) }}
{{ {'b': 1, 'A': 2} | dictsort }} {{ {'a': 1} | items | list }} {{ dict(a=1).values() | list }}
{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='role') | join(',') }}
{{ [0, 1, 2] | reject('odd') | list }} {{ [' a'] | map('trim') | first }} {{ 1 if [] | select }}
{{ messages | tojson }} {{ tools | tojson(indent=2) }} {{ [] | tojson(indent=1) }}
{{ messages | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}
{{ x | default('a') }} {{ '' | default('b', true) }} {{ '<' + '>' | safe }} {{ x | length }}
{% for v in [x, none, true, 1, 1.5, 'a', [], {}] %}{{ [v is iterable, v is sequence, v is mapping, v is number, v is integer, v is true, v is not none, v is string] }}{% endfor %}
{% generation %}a{% set y = 1 %}{% endgeneration %}{{ y }}{% if false %}{{ x | wordwrap }}{% endif %}
{{ raise_exception('No ' ~ messages | length) if messages | length > 2 }}{{ messages[1].role }}
"""  # noqa: E501


def render(files, folder):
    """What Quarry and transformers make of each chat. A refusal is None."""
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(content, newline="")
    tokenizer("qwen").save(str(folder / "tokenizer.json"))
    theirs = PreTrainedTokenizerFast.from_pretrained(folder)
    expected = []
    for messages, tools in CHATS:
        try:
            expected.append(theirs.apply_chat_template(messages, tools=tools, tokenize=False))
        except (jinja2.TemplateError, TypeError):
            expected.append(None)
    return [{"files": files, "messages": m, "tools": t} for m, t in CHATS], expected


def compare(all_files, folder):
    """Yields the files, what Quarry wrote and what transformers did."""
    made = [render(files, folder / str(i)) for i, files in enumerate(all_files)]
    cases, expected = ([x for one in made for x in one[side]] for side in (0, 1))
    for case, ours, theirs in zip(cases, probe("chats", cases, folder), expected, strict=True):
        yield case["files"], None if isinstance(ours, dict) and "refused" in ours else ours, theirs


def with_template(template):
    config = {"bos_token": {"__type": "AddedToken", "content": "<s>"}, "eos_token": "<pad>"}
    return {"chat_template.jinja": template, "tokenizer_config.json": json.dumps(config)}


def test_templates_are_followed_as_in_transformers(tmp_path):
    templates = SPACING + SNIPPETS.strip().splitlines()
    real = {"tokenizer_config.json": (judge.smollm2() / "tokenizer_config.json").read_text()}
    results = list(compare([real, *map(with_template, templates)], tmp_path))
    for files, ours, theirs in results:
        assert ours == theirs, files
    assert len({str(files) for files, ours, _ in results if ours}) == 1 + len(templates)


def test_what_cannot_be_followed_is_an_error(tmp_path):
    loop = "{%% for i in range(99999) %%}{%% set n.x = %s %%}{%% endfor %%}"
    growing = "{%% set n = namespace(x=1) %%}" + loop + "{{ n.x }}"
    table = {
        "{{ 'a' | wordwrap }}": "the filter 'wordwrap'",
        "{{ 'a'.title() }}": "the method 'title'",
        "{{ 'é' | upper }}": "beyond ASCII",
        "{% include 'other' %}": "the syntax at 'include",
        "{% if x %}": "without an end",
        "{{ " + "(" * 9999: "deep expression",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "does not come to an end",
        "{{ 'ab' * 9999999999 }}": "too much",
        "": "no chat template",
        growing % "[n.x]": "very deep values",
        growing % "[n.x, n.x]": "too much",
        growing % "[n]": "given another",
    }
    cases = [{"files": with_template(text), "messages": chat("Hi")} for text in table]
    for found, words in zip(probe("chats", cases, tmp_path), table.values(), strict=True):
        assert words in found["error"]


def talks(count):
    lines = [line for line in judge.wikitext("valid").splitlines() if len(line) > 100]
    return [chat(a[:60], b[:90]) for a, b in zip(lines[:count], lines[count:], strict=False)]


@pytest.fixture
def scoring(quarry, own_model):
    def write(data, samples):
        section = {"data": data, "samples": samples, "tokens": 64}
        quarry.write({"model": own_model, "quantize": {"method": "rtn"}, "eval": section})

    return write


def test_rows_give_the_tokens_of_a_real_template(quarry, tmp_path):
    model = make_model(tmp_path / "model", vocab_size=49152, num_hidden_layers=1)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(judge.smollm2() / name, model)
    theirs = AutoTokenizer.from_pretrained(model)
    chats = talks(30)
    names = {"user": "human", "assistant": "gpt"}
    shared = [[{"from": names[m["role"]], "value": m["content"]} for m in c] for c in chats[20:]]
    data = [
        write_rows(tmp_path / "a.jsonl", [{"messages": c} for c in chats[:10]]),
        write_rows(tmp_path / "b.parquet", [{"prompt": "", "messages": c} for c in chats[10:20]]),
        write_rows(tmp_path / "c.json", [{"conversations": c} for c in shared]),
    ]
    section = {"data": data, "samples": 12, "tokens": 64}
    quarry.write({"model": model, "quantize": {"method": "rtn"}, "eval": section})
    quarry.run()
    each = theirs.apply_chat_template(chats, return_dict=False)
    expected = [windows(sum(each[i : i + 10], []), 4, 64) for i in (0, 10, 20)]
    assert sorted(stored_windows(quarry)) == sorted(expected)


def test_bos_is_never_doubled_and_differences_are_noted(quarry, scoring, own_model, tmp_path):
    tokenizer("llama3").save(str(own_model / "tokenizer.json"))
    template = """{{ bos_token }}{{cls_token}}{{ strftime_now('%d %b %Y') }}{% for m in messages %}
{{ raise_exception('No system turns') if m.role == 'system' }}{{ m.content }}{% endfor %}"""
    for name, content in with_template(template).items():
        (own_model / name).write_text(content)
    chats = talks(20)
    rows = [{"messages": c} for c in [chat("Hi", system="Refused"), *chats]]
    scoring(write_rows(tmp_path / "a.jsonl", rows), 6)
    notes = " ".join(map(str, quarry.run()["notes"]))
    assert "2025-01-01" in notes and "'cls_token'" in notes
    assert "refuses 1 of" in notes and "line 1: No system turns" in notes

    expected = []
    for messages in chats:
        text = "01 Jan 2025" + "".join(m["content"] for m in messages)
        for token in tokenizer("llama3").encode(text).ids:
            expected += [1, token] if len(expected) % 64 == 0 and token != 1 else [token]
    assert stored_windows(quarry) == [windows(expected, 6, 64)]

    scoring(write_rows(tmp_path / "b.jsonl", rows[:1] * 20), 6)
    assert "refuses 20 of 20" in quarry.refusal()

"""What the manual holds."""

import re

import yaml

from bench.judge import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def yaml_examples():
    found = {path.name: yaml.safe_load(path.read_text()) for path in (ROOT / "recipes").iterdir()}
    for page in PAGES:
        for number, text in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.S)):
            found[f"{page.name} {number}"] = yaml.safe_load(text)
    return dict(sorted(found.items()))

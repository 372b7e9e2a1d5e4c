"""Draws KL against time from the latest figures of the standard benchmark at each bit width."""

import json
import os

from matplotlib import pyplot, rcParams, ticker

from bench.judge import ROOT
from bench.standard import CACHE, PEERS

MARKERS = {"autoround": "s", "gptq": "^", "rtn": "v", "auto-round": "s", "llm-compressor": "^"}


def main() -> None:
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, panels = pyplot.subplots(1, 3, figsize=(11, 3.6), layout="constrained")
    for bits, axes in zip((4, 3, 2), panels, strict=True):
        setting = f"smollm2-4-w{bits}-128x512-200-t{len(os.sched_getaffinity(0))}"
        figures = json.loads((CACHE / f"figures/{setting}.json").read_text())
        points = {tool: (own["seconds"], own["wikitext"]) for tool, own in figures.items()}
        efforts = [points[tool] for tool in sorted(points) if tool.split(",")[0] == "auto"]
        axes.plot(*zip(*efforts, strict=True), color="tab:blue", linewidth=1)
        for tool, point in points.items():
            color = "tab:red" if tool in PEERS else "tab:blue"
            axes.plot(*point, MARKERS.get(tool, "o"), color=color)
            label = tool.removeprefix("auto,").replace("=", " ")
            offset = (0, -13 if "effort" in tool else 6)
            axes.annotate(label, point, offset, textcoords="offset points", ha="center")
        axes.set(xscale="log", xlabel="seconds", title=f"W{bits}A16", xlim=(12, 1400))
        axes.set_ylim(0, 1.15 * max(kl for _, kl in points.values()))
        axes.set_xticks([20, 50, 100, 200, 500, 1000])
        axes.xaxis.set_major_formatter(ticker.ScalarFormatter())
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("KL to the source on WikiText-2")
    bare = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(ROOT / "docs/kl-against-time.svg", metadata=bare)


if __name__ == "__main__":
    main()

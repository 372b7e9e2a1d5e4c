import copy
import gc
import shutil

import pytest
from cluster import Cluster, reference
from harness import Quarry
from hub_server import Hub
from models import make_model

from bench.judge import wikitext

# Files that share what is slow to make, such as the peers' loaders, share a process. The longest
# groups are handed out first.
GROUPS = [
    ["judges", "compare", "other_tools", "formats", "families"],
    ["faults", "storage", "network", "cluster"],
    ["crashes"],
    ["onnx"],
    ["runs"],
    ["gguf"],
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    def place(item):
        name = item.path.stem.removeprefix("test_")
        return next(((i, own[0]) for i, own in enumerate(GROUPS) if name in own), (99, name))

    items.sort(key=place)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(place(item)[1]))
    gc.freeze()  # The judges' modules need not be searched for garbage.


def pytest_sessionfinish():
    gc.unfreeze()  # Or some of them would report leaks.


@pytest.fixture
def quarry(tmp_path):
    runner = Quarry(tmp_path)
    yield runner
    runner.stop_all()


@pytest.fixture
def hub(quarry, tmp_path, monkeypatch):
    """An empty stand-in Hub, which `quarry` uses, with no token and its cache in hf/hub."""
    server = Hub()
    # The official client's default, whatever the environment sets for the real Hub.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10)
    quarry.env = {k: v for k, v in quarry.env.items() if not k.startswith(("HF_", "HUGGING"))}
    quarry.env |= server.environment(tmp_path / "hf")
    yield server
    server.close()
    assert not server.violations


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def own_model(tiny, tmp_path):
    """A copy that the test may damage."""
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "wiki.txt"
    path.write_text(wikitext("valid")[:60_000])
    return path


@pytest.fixture
def recipe(quick):
    return copy.deepcopy(quick) | {"eval": {"samples": 4}}


@pytest.fixture
def cluster(quarry):
    return Cluster(quarry)


@pytest.fixture(scope="session")
def quick(tiny, text):
    return {
        "model": tiny,
        "quantize": {"method": "autoround", "iterations": 20},
        "calibration": {"data": text, "samples": 16, "tokens": 64},
        "eval": {"samples": 2},
    }


@pytest.fixture(scope="session")
def quick_bytes(quick, tmp_path_factory):
    return reference(quick, tmp_path_factory.mktemp("quick"))


@pytest.fixture(scope="session")
def slow(quick):
    """A block takes seconds, so it can be caught in the middle."""
    return quick | {"quantize": {"method": "autoround", "iterations": 500}}


@pytest.fixture(scope="session")
def slow_bytes(slow, tmp_path_factory):
    return reference(slow, tmp_path_factory.mktemp("slow"))

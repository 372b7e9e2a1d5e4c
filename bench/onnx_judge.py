"""Runs ONNX outputs in ONNX Runtime and onnxruntime-genai, whichever tool made them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import onnxruntime_genai as genai
import torch

TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int64)": np.int64}


class Session:
    """A graph on the CPU, which remembers its states from one call to the next."""

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        decoder = json.loads(path.with_name("genai_config.json").read_text())["model"]["decoder"]
        self.sizes = {"past_sequence_length": 0, "kv_cache_dim": decoder["head_size"]}
        self.reset()

    def reset(self) -> None:
        self.length = 0
        self.outputs: dict[str, Any] = {}

    def __call__(self, ids: torch.Tensor, **given: torch.Tensor) -> torch.Tensor:
        """Returns the logits of these next tokens, if the graph has any."""
        batch, end = len(ids), self.length + ids.shape[1]
        known = given | {"input_ids": ids, "attention_mask": torch.ones(batch, end)}
        feeds = {}
        for port in self.session.get_inputs():
            present = "present." + port.name.partition(".")[2]
            if port.name in known:
                value = known[port.name].numpy()
            elif port.name == "position_ids":
                shape = (*port.shape[:-2], *ids.shape)
                value = np.broadcast_to(np.arange(self.length, end), shape)
            elif present in self.outputs:
                value = self.outputs[present]
            else:
                sizes = (self.sizes.get(size, size) for size in port.shape[1:])
                value = np.zeros([batch, *sizes])
            feeds[port.name] = np.ascontiguousarray(value, TYPES[port.type])
        names = [port.name for port in self.session.get_outputs()]
        self.outputs = dict(zip(names, self.session.run(None, feeds), strict=True))
        self.length = end
        return torch.from_numpy(self.outputs[names[0]]).float()


def generator(model: Any, ids: Sequence[int], **search: float) -> Any:
    """Greedy, with the prompt taken in."""
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(do_sample=False, **search)
    made = genai.Generator(model, parameters)
    made.append_tokens(ids)
    return made


def generate(model: Any, ids: Sequence[int], most: int) -> list[int]:
    made = generator(model, ids, max_length=len(ids) + most)
    while not made.is_done():
        made.generate_next_token()
    return [int(token) for token in made.get_sequence(0)[len(ids) :]]

"""Reading a Transformers folder, local or from the hub: its config, tensors and tokenizer."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
from safetensors import SafetensorError
from safetensors.numpy import load_file

from pretrax.data.tokenizer_directory import FILE_PATTERNS
from pretrax.errors import PretraxError
from pretrax.exchange.tensors import Arrays
from pretrax.hub import download

ADAPTER_CONFIG = "adapter_config.json"
WANTED = ("model*.safetensors*", *FILE_PATTERNS)
# Masks, ranges and frequencies that older versions saved with the weights. None is learned.
BUFFER = re.compile(r"\.(attn|attention)\.(masked_)?bias$|position_ids$|\.inv_freq$")
UNUSED = re.compile(r"EncDecAttention\.relative_attention_bias")
"""T5's cross-attention has no positions."""


def find_folder(source: str | Path, patterns: Sequence[str] = WANTED) -> Path:
    folder = Path(source).expanduser()
    if (folder / "checkpoints").is_dir() and "pretrax_format" in read_json(folder / "config.json"):
        raise PretraxError(f"{source} is already a run, and needs no import. Use it as it is.")
    if folder.is_dir():
        return folder
    if isinstance(source, Path) or folder.exists() or str(source).startswith((".", "/", "~")):
        raise PretraxError(f"{source} is not a folder. Name the folder that holds config.json.")
    return download(source, patterns, "a folder")


def read_json(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(file.read_bytes())
    except FileNotFoundError:
        raise PretraxError(f"There is no {file}. Name a folder that Transformers saved.") from None
    except ValueError as error:
        raise PretraxError(f"{file} is not valid JSON: {error}. Restore it.") from None
    if not isinstance(value, dict):
        raise PretraxError(f"{file} does not hold a JSON object. Restore it.")
    return value


def read_tensors(folder: Path) -> Arrays:
    """Under today's names, without buffers."""
    index, files = folder / "model.safetensors.index.json", ["model.safetensors"]
    if not (folder / files[0]).exists():
        if not index.exists():
            raise PretraxError(
                f"{folder} has no model.safetensors. Pretrax loads no pickles: "
                "convert the model with Transformers' save_pretrained."
            )
        files = sorted(set(read_json(index).get("weight_map", {}).values()))
    tensors: Arrays = {}
    for name in files:
        try:
            tensors |= load_file(folder / name, backend="pread")  # a mapping would double the RSS
        except (OSError, SafetensorError) as error:
            raise PretraxError(f"Cannot read {folder / name}: {error}. Fetch it again.") from None
    return {
        name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): tensor
        for name, tensor in tensors.items()
        if not (BUFFER.search(name) or UNUSED.search(name))
    }

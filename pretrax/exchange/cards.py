"""The model card of an export: what was trained, and code that runs it."""

import json
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from pretrax.exchange.matching import Match
from pretrax.models import ModelSettings
from pretrax.objectives import Objective
from pretrax.objectives.tasks import Responses, TaskObjective
from pretrax.training.stored import StoredRun

TORCH_ACTIVATIONS = {
    "relu": "F.relu(x)",
    "relu2": "F.relu(x).square()",
    "gelu": "F.gelu(x)",
    "gelu_tanh": 'F.gelu(x, approximate="tanh")',
    "silu": "F.silu(x)",
}
LOCAL_PATH = re.compile(r"(/|~\w*/|\.\.?/|[A-Za-z]:\\|gs://).")
ONE_WAY_XLNET = (
    "This is a left-to-right model: the logits at a position are for the next token. The class's "
    "`labels` and `generate` assume XLNet's query stream, and do not apply. Pad on the right, and "
    "give no `attention_mask`."
)


def model_card(stored: StoredRun, step: int, usage: str, generator: bool) -> str:
    """Names files but not the folders that they were in: cards get published."""
    settings, resolved = stored.folder.read()
    result, data = stored.folder.result() or {}, stored.config.data
    facts: dict[str, Any] = {
        "objective": settings["objective"] | {"name": Path(stored.config.objective_name).name}
    }
    for part in facts["objective"].get("parts", ()):
        part["name"] = Path(part["name"]).name
    facts |= {"exported_part": stored.part} if stored.part else {}
    if resolved.imported_from:
        facts["imported_from"] = resolved.imported_from
        if resolved.revision:
            facts["revision"] = resolved.revision
    else:
        groups = [[names] if isinstance(names, str) else names for names, _ in data.mixture()]
        sources = [Path(name).name for names in groups for name in names or ["built-in corpus"]]
        facts["data"] = {"sources": sources, **result.get("data", {})}
        facts["budget"] = {"steps": step}
        if first := next(stored.folder.logged(), None):  # step 1, unless the log was left behind
            facts["budget"]["tokens"] = step * first["tokens"]
        if result:
            facts["budget"]["flops"] = result["flops"] * step / result["steps"]
        facts["scores"] = _scores(stored, step) | {
            k: result[k] for k in ("dev", "test") if k in result
        }
    title = f"A {'generator' if generator else 'model'} exported from Pretrax"
    # Indented JSON is a code block that no text inside it can close.
    text = json.dumps(remove_directories(facts), indent=2)
    listing = "".join(f"    {line}\n" for line in text.splitlines())
    return f"# {title}\n\n## Use\n\n{usage}\n\n## Training\n\n{listing}"


def remove_directories(value: Any) -> Any:
    """Return the JSON `value` with each local path in it reduced to its last component."""
    if isinstance(value, str) and LOCAL_PATH.match(value):
        return PureWindowsPath(value).name  # which splits at both kinds of slash
    if isinstance(value, list | tuple):
        return [remove_directories(item) for item in value]
    if isinstance(value, dict):
        return {
            # A class label may look like a path, as /people/person does.
            key: item if key == "labels" else remove_directories(item)
            for key, item in value.items()
        }
    return value


def _scores(stored: StoredRun, step: int) -> dict[str, Any]:
    """The validation of this very step, if there was one."""
    records = (record for record in stored.folder.logged() if record["step"] == step)
    record: dict[str, Any] = next(records, {})
    own = f"valid_{stored.part}"
    return {name: value for name, value in record.items() if name.startswith(own)}


def _code(*lines: str) -> str:
    return "\n".join(["```python", *lines, "```"])


def stock_usage(match: Match, objective: Objective, beside: list[str]) -> str:
    one_way = match.family.model_type == "xlnet" and objective.causal
    inputs = 'inputs["input_ids"]' if one_way else "**inputs"
    texts = '"Some text."'
    if objective.task in ("choice", "spans"):
        texts = '["A question?"] * 2, ["Some text.", "More."], padding=True'
    load = (
        f"from transformers import AutoTokenizer, {match.name}",
        "",
        'folder = "."',
        f"model = {match.name}.from_pretrained(folder)",
        f'inputs = AutoTokenizer.from_pretrained(folder)({texts}, return_tensors="pt")',
    )
    notes = [ONE_WAY_XLNET] if one_way else []
    if isinstance(objective, TaskObjective):
        notes.append(_task_note(objective))
    if objective.task == "text_to_text":
        written = "ids = model.generate(**inputs, num_beams=4, max_new_tokens=20)"
        return _code(
            *load,
            written,
            "text = AutoTokenizer.from_pretrained(folder).decode(ids[0], skip_special_tokens=True)",
        )
    if objective.reads_prompt_whole:
        notes.append(
            "It was trained to read a prompt in both directions. This class reads it left to right."
        )
    if match.head and objective.task == "choice":
        inputs = "**{name: rows[None] for name, rows in inputs.items()}"
    if match.head and beside:
        notes.append("`heads.safetensors` holds the weights that this class does not use.")
    if match.head:
        return "\n\n".join([*notes, _code(*load, f"logits = model({inputs})[0]")])
    notes.append(
        "Transformers has no class for this model's head, so `model.safetensors` is the trunk, "
        "for `AutoModel`. The other weights are in `heads.safetensors`, with each kernel stored "
        "as inputs by outputs."
    )
    imports = ("import torch.nn.functional as F", "from safetensors.torch import load_file")
    states = f"x = model({inputs}).last_hidden_state"
    head = ['w = load_file(f"{folder}/heads.safetensors")'] if beside else []
    if match.has_standard_head:
        head += _head_code(match.model, objective, beside)
    return "\n\n".join([*notes, _code(*imports, *load, states, *head)])


def _task_note(objective: TaskObjective) -> str:
    if isinstance(objective, Responses):
        return 'End a prompt without a space. Write a chat as "User: ...\\nAssistant:".'
    if objective.pooled:
        place = "first" if objective.settings.framing == "first" else "last"
        return f"A text's output is that of its {place} token, padding aside."
    if objective.task == "spans":
        return "Give the question, then the context. The outputs are for an answer's start and end."
    piece = "last" if objective.causal else "first"
    return f"Join the words with spaces. A word's tag is that of its {piece} token."


def _head_code(model: ModelSettings, objective: Objective, beside: list[str]) -> list[str]:
    """PyTorch for the main head, if it is a built-in one."""

    def plus(name: str) -> str:
        return f' + w["{name}"]' if name in beside else ""

    def dense(name: str) -> str:
        return f'x @ w["{name}.kernel"]{plus(f"{name}.bias")}'

    def normed_transform(head: str) -> list[str]:
        normed = f"F.{model.norm}_norm(x, x.shape[-1:], eps={model.norm_epsilon})"
        scale = f' * w["{head}.norm.scale"]' if f"{head}.norm.scale" in beside else ""
        shifted = f"x = {normed}{scale}{plus(f'{head}.norm.bias')}"
        return [f"x = {dense(f'{head}.transform')}", activate, shifted]

    lines: list[str] = []
    activate = f"x = {TORCH_ACTIVATIONS[model.activation]}"
    if objective.task == "detection":
        hidden, output = (dense(f"heads.detector.{name}") for name in ("transform", "output"))
        return [*lines, f"x = {hidden}", activate, f"logits = {output}"]
    if isinstance(objective, TaskObjective) and not isinstance(objective, Responses):
        pooler = (
            dense("backbone.pooler")
            if "backbone.pooler.kernel" in beside
            else "model.pooler.dense(x)"
        )
        lines += {
            "linear": [],
            "pooler": [f"x = ({pooler}).tanh()"],
            "gelu": [f"x = F.gelu({dense('heads.task.transform')})"],
            "normed": normed_transform("heads.task"),
        }[objective.settings.head]
        return [*lines, f"logits = {dense('heads.task.output')}"]
    if model.head_transform:
        lines += normed_transform("heads.tokens")
    matrix = "model.get_input_embeddings().weight" if model.tie_head else 'w["heads.tokens.matrix"]'
    lines.append(f"logits = x @ {matrix}.T{plus('heads.tokens.bias')}")
    if model.softcap:
        lines.append(f"logits = {model.softcap} * (logits / {model.softcap}).tanh()")
    return lines


def bundle_usage(objective: Objective) -> str:
    about = (
        f"`forward.stablehlo` takes the weights and any number of rows of {objective.length} "
        "tokens, padded on the right. It returns the main head's logits and the final states. "
        "It needs jax, flatbuffers, safetensors and tokenizers, and not Pretrax."
    )
    decodes = objective.task == "text_to_text"
    about += " The logits are the decoder's, whose ids start with the padding token." * decodes
    code = _code(
        "from pathlib import Path",
        "",
        "import jax",
        "import numpy as np",
        "from safetensors.numpy import load_file",
        "from tokenizers import Tokenizer",
        "",
        'folder = "."',
        'serialized = bytearray(Path(folder, "forward.stablehlo").read_bytes())',
        "forward = jax.export.deserialize(serialized)",
        'weights = load_file(f"{folder}/model.safetensors")',
        'tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")',
        f"tokenizer.enable_padding(length={objective.length}, pad_id={objective.vocabulary.pad})",
        'texts = tokenizer.encode_batch(["Some text.", "More."])',
        "ids = np.int32([text.ids for text in texts])",
        "real = np.bool_([text.attention_mask for text in texts])",
        "segments = np.int32([text.type_ids for text in texts])",
        *[f"decoder_ids = np.full_like(ids, {objective.vocabulary.pad})"] * decodes,
        f"logits, states = forward.call(weights, ids, real, segments{', decoder_ids' * decodes})",
    )
    return f"{about}\n\n{code}"

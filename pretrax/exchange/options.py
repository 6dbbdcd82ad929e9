"""How settings are spelt in a Transformers config. Each option can be written and read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from pretrax.errors import PretraxError
from pretrax.models import ModelSettings
from pretrax.models.settings import DropoutSite

Values = dict[str, Any]
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
    "silu": "silu",
    "swish": "silu",
}


class Option(Protocol):
    def write(self, model: ModelSettings) -> Values:
        """Config entries. Where they cannot say what `model` does, reading them back shows it."""

    def read(self, config: Values) -> Values:
        """Settings. Raises PretraxError on an entry that Pretrax cannot compute.

        It looks up each key that it accounts for with `config.get`, whatever the other values are.
        """


def unsupported(key: str, value: Any) -> PretraxError:
    return PretraxError(f"Pretrax has no setting for this model's {key}={value!r}.")


@dataclass(frozen=True)
class Same:
    """`default` is what Transformers assumes when the entry is missing."""

    ours: str
    theirs: str
    default: Any = None

    def write(self, model: ModelSettings) -> Values:
        value = model.trunk().get(self.ours)
        return {self.theirs: getattr(model, self.ours) if value is None else value}

    def read(self, config: Values) -> Values:
        return {self.ours: config.get(self.theirs, self.default)}


@dataclass(frozen=True)
class Activation:
    theirs: str
    default: str
    names: Mapping[str, str] | None = None

    def write(self, model: ModelSettings) -> Values:
        spellings = (k for k, v in (self.names or ACTIVATIONS).items() if v == model.activation)
        return {self.theirs: next(spellings, self.default)}

    def read(self, config: Values) -> Values:
        names, name = self.names or ACTIVATIONS, config.get(self.theirs, self.default)
        if name not in names:
            raise unsupported(self.theirs, name)
        return {"activation": names[name]}


@dataclass(frozen=True)
class Defaults:
    """Entries that change the function, and that must keep these, their default values."""

    entries: Values

    def write(self, model: ModelSettings) -> Values:
        return {}

    def read(self, config: Values) -> Values:
        for key, value in self.entries.items():
            if config.get(key, value) != value:
                raise unsupported(key, config[key])
        return {}


@dataclass(frozen=True)
class OneOf:
    """An entry that maps to no setting, and that Pretrax can compute for these values only."""

    key: str
    values: tuple[Any, ...]

    def write(self, model: ModelSettings) -> Values:
        return {}

    def read(self, config: Values) -> Values:
        value = config.get(self.key, self.values[0])
        if value not in self.values:
            raise unsupported(self.key, value)
        return {}


@dataclass(frozen=True)
class Dropout:
    """Each entry's sites, of which the first gives its value. A model has one rate for all."""

    sites: Mapping[str, tuple[DropoutSite, ...]]

    def write(self, model: ModelSettings) -> Values:
        return {key: model.dropout_at(sites[0]) for key, sites in self.sites.items()}

    def read(self, config: Values) -> Values:
        rates = {
            site: config.get(key) or 0.0 for key, sites in self.sites.items() for site in sites
        }
        active_sites = tuple(site for site, rate in rates.items() if rate > 0)
        if not active_sites:
            return {"dropout": 0.0}
        return {"dropout": max(rates.values()), "dropout_sites": active_sites}


def _read_rotary_base(key: str, parameters: Values | None, default: float) -> float:
    """Return the base in the RoPE `parameters` under `key`, which must state no scaling."""
    unscaled = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}
    remaining = dict(parameters or {})
    base = remaining.pop("rope_theta", default)
    if not remaining.items() <= unscaled.items():
        raise unsupported(key, parameters)
    return base


class Rotary:
    def write(self, model: ModelSettings) -> Values:
        return {"rope_parameters": {"rope_type": "default", "rope_theta": model.rotary_base}}

    def read(self, config: Values) -> Values:
        default = config.get("rope_theta", 10_000.0)
        base = _read_rotary_base("rope_parameters", config.get("rope_parameters"), default)
        if scaling := config.get("rope_scaling"):  # the older key replaces the newer one
            base = _read_rotary_base("rope_scaling", scaling, default)
        return {"rotary_base": base}


class LlamaHeadDim:
    """Llama's heads may have any width, but its config wants their count to divide the model's."""

    def write(self, model: ModelSettings) -> Values:
        return {"head_dim": model.head_width}

    def read(self, config: Values) -> Values:
        head_dim = config.get("head_dim")
        width = config.get("hidden_size")
        heads = config.get("num_attention_heads")
        if not (width and heads):
            return {"head_dim": head_dim}
        if width % heads:
            raise PretraxError("It needs num_attention_heads to divide hidden_size.")
        if head_dim == width // heads:
            return {}
        return {"head_dim": head_dim}


class FullAttention:
    """With windows in its config, Transformers' KV cache drops keys even for a class with none."""

    def write(self, model: ModelSettings) -> Values:
        return {}

    def read(self, config: Values) -> Values:
        layer_types = config.get("layer_types") or []
        if set(layer_types) - {"full_attention"}:
            raise unsupported("layer_types", layer_types)
        return Defaults({"sliding_window": None, "attention_chunk_size": None}).read(config)


class ModernBertWindows:
    """Its `local_attention` is a window's whole width, and each kind of layer has its own base."""

    def write(self, model: ModelSettings) -> Values:
        windows = [model.windows[i % len(model.windows)] for i in range(model.layers)]
        bases = {
            "full_attention": model.rotary_base,
            "sliding_attention": model.window_rotary_base or model.rotary_base,
        }
        return {
            "layer_types": ["sliding_attention" if w else "full_attention" for w in windows],
            "local_attention": 2 * (max(*windows, 2) - 1),
            "rope_parameters": {
                k: {"rope_type": "default", "rope_theta": v} for k, v in bases.items()
            },
        }

    def read(self, config: Values) -> Values:
        period = config.get("global_attn_every_n_layers", 3)
        kinds = config.get("layer_types")
        if kinds is None:
            kinds = ["full_attention"] + ["sliding_attention"] * (period - 1)
        elif len(kinds) != config.get("num_hidden_layers", 22):
            raise unsupported("layer_types", kinds)
        # `sliding_window` is half of `local_attention`, and replaces it.
        window = config.get("sliding_window", config.get("local_attention", 128) // 2) + 1
        windows = {"full_attention": 0, "sliding_attention": window}
        if set(kinds) - windows.keys():
            raise unsupported("layer_types", kinds)
        rotary = config.get("rope_parameters") or {}
        if rotary.keys() - windows.keys():
            raise unsupported("rope_parameters", rotary)
        global_base = config.get("global_rope_theta", 160_000.0)
        local_base = config.get("local_rope_theta", 10_000.0)
        return {
            "windows": _period([windows[kind] for kind in kinds]),
            "rotary_base": _read_rotary_base(
                "rope_parameters", rotary.get("full_attention"), global_base
            ),
            "window_rotary_base": _read_rotary_base(
                "rope_parameters", rotary.get("sliding_attention"), local_base
            ),
        }


class NeoWindows:
    def write(self, model: ModelSettings) -> Values:
        kinds = ["local" if window else "global" for window in model.trunk()["windows"]]
        repeats = model.layers // len(kinds)
        return {"attention_types": [[kinds, repeats]], "window_size": max(*model.windows, 1)}

    def read(self, config: Values) -> Values:
        groups = config.get("attention_types") or [[["global", "local"], 12]]
        kinds = [kind for pattern, repeats in groups for kind in pattern * repeats]
        kinds = config.get("attention_layers", kinds)  # the expanded list wins
        if not kinds or set(kinds) - {"global", "local"}:
            raise unsupported("attention_layers", kinds)
        window = config.get("window_size", 256)
        return {"windows": _period([window if kind == "local" else 0 for kind in kinds])}


def _period(pattern: list[int]) -> tuple[int, ...]:
    """The shortest start of `pattern` that gives it all by repeating. A scan compiles only that."""
    size = next(n for n in range(1, len(pattern) + 1) if pattern[n:] == pattern[:-n])
    return tuple(pattern[:size])


class RobertaPositions:
    """Its first position is the padding id plus one, and the rows before count in its size."""

    def write(self, model: ModelSettings) -> Values:
        return {"max_position_embeddings": model.position_offset + (model.max_positions or 1)}

    def read(self, config: Values) -> Values:
        offset = config.get("pad_token_id", 1) + 1
        rows = config.get("max_position_embeddings", 512)
        return {"position_offset": offset, "max_positions": rows - offset}


class Segments(Same):
    """BERT's table of segments cannot be empty."""

    def write(self, model: ModelSettings) -> Values:
        return {self.theirs: model.segment_types or 1}


class DecoderLayers(Same):
    def write(self, model: ModelSettings) -> Values:
        return {self.theirs: model.decoder_layers or model.layers}


class XLNetHeadDim:
    """XLNet states a head's width, which must be the model's divided by the heads."""

    def write(self, model: ModelSettings) -> Values:
        return {}

    def read(self, config: Values) -> Values:
        implied = config.get("d_model", 1024) // config.get("n_head", 16)
        return OneOf("d_head", (implied, None)).read(config)


class MarianVocabulary:
    """Its decoder may have a vocabulary of its own, and Pretrax's shares the encoder's."""

    def write(self, model: ModelSettings) -> Values:
        return {}

    def read(self, config: Values) -> Values:
        return OneOf("decoder_vocab_size", (config.get("vocab_size"), None)).read(config)


class T5Heads:
    def write(self, model: ModelSettings) -> Values:
        return {"num_heads": model.heads, "d_kv": model.head_width}

    def read(self, config: Values) -> Values:
        heads = config.get("num_heads", 8)
        head_dim = config.get("d_kv", 64)
        if heads * head_dim == config.get("d_model", 512):
            return {"heads": heads}
        return {"heads": heads, "head_dim": head_dim}


class T5FeedForward:
    """One entry holds the gating and the activation. Gated, "gelu" is the approximation.

    Transformers derives `dense_act_fn` and `is_gated_act` from it, unless the config has them.
    """

    def write(self, model: ModelSettings) -> Values:
        name = Activation("name", "relu").write(model)["name"]
        entries = {"feed_forward_proj": "gated-" * model.gated + name}
        if model.gated and name == "gelu":
            entries["dense_act_fn"] = name
        return entries

    def read(self, config: Values) -> Values:
        entry = config.get("feed_forward_proj", "relu")
        name = "gelu_new" if entry == "gated-gelu" else entry.removeprefix("gated-")
        key = "dense_act_fn" if "dense_act_fn" in config else "feed_forward_proj"
        activation = Activation(key, config.get("dense_act_fn", name)).read({})
        return activation | {"gated": config.get("is_gated_act", entry.startswith("gated-"))}


class AlbertEmbeddings(Same):
    """ALBERT projects its embeddings even when their width needs no change, and we do not."""

    def read(self, config: Values) -> Values:
        if config.get(self.theirs, self.default) == config.get("hidden_size"):
            raise PretraxError("It needs model.embedding_width to differ from model.width.")
        return super().read(config)

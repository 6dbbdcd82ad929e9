"""The tables of GPT and its successors."""

from pretrax.exchange.family import CLASSIC_TRUNK, Family, Head
from pretrax.exchange.options import (
    Activation,
    Defaults,
    Dropout,
    FullAttention,
    LlamaHeadDim,
    NeoWindows,
    OneOf,
    Rotary,
    Same,
)
from pretrax.exchange.rewrites import (
    ATTENTION,
    BLOCKS,
    EMBEDDINGS,
    OppositeRotation,
    PositionsFromZero,
    UnscaledScores,
)
from pretrax.exchange.tensors import dense, norm, weight

QKV = tuple(f"{ATTENTION}.{name}" for name in ("query", "key", "value"))
FEED_FORWARD, FINAL_NORM = f"{BLOCKS}.feed_forward", "backbone.encoder.norm"
EITHER_WAY = {True: {}, False: {"is_causal": False}}


def _causal(name: str, embeddings: str, tied: bool, *options: Same) -> Head:
    return Head(
        name,
        weight("heads.tokens.matrix", "lm_head.weight"),
        settings={} if options else {"softcap": None},
        options=(Same("tie_head", "tie_word_embeddings", tied), *options),
        copies={"lm_head.weight": embeddings},
    )


_CAUSAL_DECODER = (Defaults({"is_causal": True, "is_encoder_decoder": False}), FullAttention())
_GPT_OPTIONS = (
    Same("layers", "n_layer", 12),
    Same("width", "n_embd", 768),
    Same("heads", "n_head", 12),
    Same("norm_epsilon", "layer_norm_epsilon", 1e-5),
    Dropout(
        {"embd_pdrop": ("embedding",), "attn_pdrop": ("attention",), "resid_pdrop": ("residual",)}
    ),
    *_CAUSAL_DECODER,
)
_GPT_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
# Transformers reads none of these for a GPT. They are left from earlier versions.
_GPT_HARMLESS = ("is_decoder", "n_ctx", "n_special", "predict_special_tokens")
_GPT_NORMS = (
    *norm(f"{BLOCKS}.attention_norm", "h.{}.ln_1"),
    *norm(f"{BLOCKS}.feed_forward_norm", "h.{}.ln_2"),
    *norm(FINAL_NORM, "ln_f"),
)
_GPT_BLOCKS = (
    *dense(QKV, "h.{}.attn.c_attn", "conv"),
    *dense(f"{ATTENTION}.output", "h.{}.attn.c_proj", "conv"),
    *dense(f"{FEED_FORWARD}.up", "h.{}.mlp.c_fc", "conv"),
    *dense(f"{FEED_FORWARD}.down", "h.{}.mlp.c_proj", "conv"),
    *_GPT_NORMS,
)
_GPT2_TABLES = (
    *weight(f"{EMBEDDINGS}.tokens", "wte.weight"),
    *weight(f"{EMBEDDINGS}.positions", "wpe.weight"),
)

GPT1 = Family(
    "openai-gpt",
    "OpenAIGPTModel",
    "transformer",
    CLASSIC_TRUNK,
    options=(
        *_GPT_OPTIONS,
        Same("max_positions", "n_positions", 512),
        # In this class, "gelu" is the approximation.
        Activation(
            "afn", "gelu", {"gelu": "gelu_tanh", "relu": "relu", "silu": "silu", "swish": "silu"}
        ),
    ),
    tensors=(
        *weight(f"{EMBEDDINGS}.tokens", "tokens_embed.weight"),
        *weight(f"{EMBEDDINGS}.positions", "positions_embed.weight"),
        *_GPT_BLOCKS,
    ),
    heads={"causal": _causal("OpenAIGPTLMHeadModel", "transformer.tokens_embed.weight", True)},
    directions={True: {}},
    rewrites=(PositionsFromZero(),),
    aliases=_GPT_ALIASES,
    harmless_keys=_GPT_HARMLESS,
)

GPT2 = Family(
    "gpt2",
    "GPT2Model",
    "transformer",
    CLASSIC_TRUNK | {"norm_position": "pre"},
    options=(
        *_GPT_OPTIONS,
        Same("max_positions", "n_positions", 1024),
        Same("hidden_width", "n_inner"),
        Activation("activation_function", "gelu_new"),
        Defaults({"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}),
    ),
    tensors=(*_GPT2_TABLES, *_GPT_BLOCKS),
    heads={"causal": _causal("GPT2LMHeadModel", "transformer.wte.weight", True)},
    directions={True: {}},
    rewrites=(PositionsFromZero(),),
    aliases=_GPT_ALIASES,
    harmless_keys=(*_GPT_HARMLESS, "reorder_and_upcast_attn"),
)

GPT_NEO = Family(
    "gpt_neo",
    "GPTNeoModel",
    "transformer",
    GPT2.settings,
    options=(
        Same("layers", "num_layers", 24),
        Same("width", "hidden_size", 2048),
        Same("heads", "num_heads", 16),
        Same("hidden_width", "intermediate_size"),
        Same("max_positions", "max_position_embeddings", 2048),
        Same("norm_epsilon", "layer_norm_epsilon", 1e-5),
        Activation("activation_function", "gelu_new"),
        NeoWindows(),
        Dropout(
            {
                "embed_dropout": ("embedding",),
                "attention_dropout": ("attention",),
                "resid_dropout": ("residual",),
            }
        ),
        *_CAUSAL_DECODER,
    ),
    tensors=(
        *_GPT2_TABLES,
        *(
            weight(
                f"{layer}.kernel", f"h.{{}}.attn.attention.{letter}_proj.weight", transposed=True
            )[0]
            for layer, letter in zip(QKV, "qkv", strict=True)
        ),
        *dense(f"{ATTENTION}.output", "h.{}.attn.attention.out_proj"),
        *dense(f"{FEED_FORWARD}.up", "h.{}.mlp.c_fc"),
        *dense(f"{FEED_FORWARD}.down", "h.{}.mlp.c_proj"),
        *_GPT_NORMS,
    ),
    heads={"causal": _causal("GPTNeoForCausalLM", "transformer.wte.weight", True)},
    directions={True: {}},
    rewrites=(PositionsFromZero(), UnscaledScores()),
    aliases={"num_attention_heads": "num_heads", "num_hidden_layers": "num_layers"},
    harmless_keys=_GPT_HARMLESS,
)

_LLAMA_OPTIONS = (
    Same("layers", "num_hidden_layers"),
    Same("width", "hidden_size"),
    Same("heads", "num_attention_heads"),
    LlamaHeadDim(),
    Same("key_value_heads", "num_key_value_heads"),
    Same("hidden_width", "intermediate_size"),
    Same("max_positions", "max_position_embeddings", 2048),
    Same("norm_epsilon", "rms_norm_eps", 1e-6),
    Same("attention_bias", "attention_bias", False),
    Rotary(),
    Dropout({"attention_dropout": ("attention",)}),
    Defaults({"partial_rotary_factor": 1, "rope_interleaved": False, "is_encoder_decoder": False}),
    OneOf("is_causal", (True, False)),
    FullAttention(),
)
_LLAMA_ATTENTION = (
    *weight(f"{EMBEDDINGS}.tokens", "embed_tokens.weight"),
    *dense(f"{ATTENTION}.query", "layers.{}.self_attn.q_proj"),
    *dense(f"{ATTENTION}.key", "layers.{}.self_attn.k_proj"),
    *dense(f"{ATTENTION}.value", "layers.{}.self_attn.v_proj"),
    *dense(f"{ATTENTION}.output", "layers.{}.self_attn.o_proj"),
)
_RMS_ROTARY = {"norm": "rms", "norm_position": "pre", "positions": "rotary"}
_SOFTCAP = Same("softcap", "final_logit_softcapping", 15.0)

NANOCHAT = Family(
    "nanochat",
    "NanoChatModel",
    "model",
    settings={
        **_RMS_ROTARY,
        "norm_weights": "none",
        "gated": False,
        "embedding_norm": True,
        "qk_norm": True,
    },
    options=(*_LLAMA_OPTIONS, Activation("hidden_act", "relu2")),
    tensors=(
        *_LLAMA_ATTENTION,
        *dense(f"{FEED_FORWARD}.up", "layers.{}.mlp.fc1"),
        *dense(f"{FEED_FORWARD}.down", "layers.{}.mlp.fc2"),
    ),
    heads={"causal": _causal("NanoChatForCausalLM", "model.embed_tokens.weight", False, _SOFTCAP)},
    directions=EITHER_WAY,
    harmless_keys=("is_decoder",),
)

LLAMA = Family(
    "llama",
    "LlamaModel",
    "model",
    settings={
        **_RMS_ROTARY,
        "norm_weights": "scale",
        "gated": True,
        "embedding_norm": False,
        "qk_norm": False,
    },
    options=(
        *_LLAMA_OPTIONS,
        Activation("hidden_act", "silu"),
        Same("feed_forward_bias", "mlp_bias", False),
    ),
    tensors=(
        *_LLAMA_ATTENTION,
        *dense(f"{FEED_FORWARD}.gate", "layers.{}.mlp.gate_proj"),
        *dense(f"{FEED_FORWARD}.up", "layers.{}.mlp.up_proj"),
        *dense(f"{FEED_FORWARD}.down", "layers.{}.mlp.down_proj"),
        *norm(f"{BLOCKS}.attention_norm", "layers.{}.input_layernorm"),
        *norm(f"{BLOCKS}.feed_forward_norm", "layers.{}.post_attention_layernorm"),
        *norm(FINAL_NORM, "norm"),
    ),
    heads={"causal": _causal("LlamaForCausalLM", "model.embed_tokens.weight", False)},
    directions=EITHER_WAY,
    rewrites=(OppositeRotation(),),
    harmless_keys=("is_decoder", "is_llama_config", "pretraining_tp"),
)

"""The tables of the 2017 Transformer, which Marian holds, and of T5."""

from pretrax.exchange.family import CLASSIC_TRUNK, Family, Head
from pretrax.exchange.options import (
    Activation,
    DecoderLayers,
    Defaults,
    Dropout,
    MarianVocabulary,
    OneOf,
    Same,
    T5FeedForward,
    T5Heads,
)
from pretrax.exchange.rewrites import BLOCKS, DECODER, EMBEDDINGS, AsMarian, AsT5
from pretrax.exchange.tensors import Tensor, dense, norm, weight

_STACKS = {"encoder": BLOCKS, "decoder": f"{DECODER}.blocks"}
_ENCODER_DECODER = Defaults({"is_encoder_decoder": True, "is_decoder": False})
_PROJECTIONS = ("query", "key", "value", "output")


def _attention(ours: str, theirs: str, names: tuple[str, ...], normed: str) -> list[Tensor]:
    layers = zip(_PROJECTIONS, names, strict=True)
    tensors = [tensor for a, b in layers for tensor in dense(f"{ours}.{a}", f"{theirs}.{b}")]
    return [*tensors, *norm(f"{ours}_norm", normed)]


def _marian_stack(stack: str) -> list[Tensor]:
    ours, layer, names = (
        _STACKS[stack],
        f"{stack}.layers.{{}}",
        ("q_proj", "k_proj", "v_proj", "out_proj"),
    )
    kinds = {"attention": f"{layer}.self_attn", "cross_attention": f"{layer}.encoder_attn"}
    return [
        *(
            t
            for a, b in kinds.items()
            for t in _attention(f"{ours}.{a}", b, names, f"{b}_layer_norm")
        ),
        *dense(f"{ours}.feed_forward.up", f"{layer}.fc1"),
        *dense(f"{ours}.feed_forward.down", f"{layer}.fc2"),
        *norm(f"{ours}.feed_forward_norm", f"{layer}.final_layer_norm"),
    ]


MARIAN = Family(
    "marian",
    None,
    "model",
    CLASSIC_TRUNK | {"positions": "sinusoidal", "norm_epsilon": 1e-5},
    options=(
        Same("layers", "encoder_layers", 12),
        DecoderLayers("decoder_layers", "decoder_layers", 12),
        Same("width", "d_model", 1024),
        *(Same("heads", f"{stack}_attention_heads", 16) for stack in _STACKS),
        *(Same("hidden_width", f"{stack}_ffn_dim", 4096) for stack in _STACKS),
        Same("max_positions", "max_position_embeddings", 1024),
        Same("scale_embeddings", "scale_embedding", False),
        Activation("activation_function", "gelu"),
        Dropout(
            {
                "dropout": ("residual", "embedding"),
                "attention_dropout": ("attention",),
                "activation_dropout": ("hidden",),
            }
        ),
        Defaults({"share_encoder_decoder_embeddings": True, "tie_word_embeddings": True}),
        # From when Marian shared BART's class.
        Defaults(
            {
                "add_bias_logits": False,
                "add_final_layer_norm": False,
                "do_blenderbot_90_layernorm": False,
                "extra_pos_embeddings": 0,
                "normalize_before": False,
                "normalize_embedding": False,
                "static_position_embeddings": True,
            }
        ),
        MarianVocabulary(),
        _ENCODER_DECODER,
    ),
    tensors=(
        *weight(f"{EMBEDDINGS}.tokens", "shared.weight"),
        *_marian_stack("encoder"),
        *_marian_stack("decoder"),
    ),
    heads={
        "text_to_text": Head(
            "MarianMTModel",
            weight("heads.tokens.bias", "final_logits_bias", leading=1),
            settings={"tie_head": True, "head_bias": True, "softcap": None},
            copies=dict.fromkeys(
                (*(f"model.{stack}.embed_tokens.weight" for stack in _STACKS), "lm_head.weight"),
                "model.shared.weight",
            ),
        )
    },
    directions={False: {}},
    rewrites=(AsMarian(),),
    aliases={
        "hidden_size": "d_model",
        "num_attention_heads": "encoder_attention_heads",
        "num_hidden_layers": "encoder_layers",
    },
    harmless_keys=(
        *("classif_dropout", "force_bos_token_to_be_generated"),
        *("encoder_layerdrop", "decoder_layerdrop"),
    ),
)


def _t5_stack(stack: str) -> list[Tensor]:
    ours, layer = _STACKS[stack], f"{stack}.block.{{}}.layer"
    kinds = {"attention": "SelfAttention", "cross_attention": "EncDecAttention"}
    last = f"{layer}.{2 if stack == 'decoder' else 1}"
    return [
        *(
            tensor
            for i, (a, b) in enumerate(kinds.items())
            for tensor in _attention(
                f"{ours}.{a}", f"{layer}.{i}.{b}", tuple("qkvo"), f"{layer}.{i}.layer_norm"
            )
        ),
        *weight(
            f"{ours}.attention.buckets.table",
            f"{layer}.0.SelfAttention.relative_attention_bias.weight",
        ),
        *dense(f"{ours}.feed_forward.gate", f"{last}.DenseReluDense.wi_0"),
        *dense(
            f"{ours}.feed_forward.up",
            f"{last}.DenseReluDense.wi_1",
            only_with=f"{ours}.feed_forward.gate.kernel",
        ),
        *dense(f"{ours}.feed_forward.up", f"{last}.DenseReluDense.wi"),
        *dense(f"{ours}.feed_forward.down", f"{last}.DenseReluDense.wo"),
        *norm(f"{ours}.feed_forward_norm", f"{last}.layer_norm"),
        *norm(ours.replace("blocks", "norm"), f"{stack}.final_layer_norm"),
    ]


T5 = Family(
    "t5",
    None,
    "",
    settings={
        "norm": "rms",
        "norm_weights": "scale",
        "norm_position": "pre",
        "embedding_norm": False,
        "qk_norm": False,
        "positions": "buckets",
    },
    options=(
        Same("layers", "num_layers", 6),
        DecoderLayers("decoder_layers", "num_decoder_layers"),
        Same("width", "d_model", 512),
        T5Heads(),
        Same("hidden_width", "d_ff", 2048),
        Same("norm_epsilon", "layer_norm_epsilon", 1e-6),
        T5FeedForward(),
        Dropout({"dropout_rate": ("residual", "embedding", "attention", "hidden", "output")}),
        OneOf("scale_decoder_outputs", (True, False)),  # AsT5 applies it to the weights
        _ENCODER_DECODER,
        Defaults({"relative_attention_num_buckets": 32, "relative_attention_max_distance": 128}),
    ),
    tensors=(
        *weight(f"{EMBEDDINGS}.tokens", "shared.weight"),
        *_t5_stack("encoder"),
        *_t5_stack("decoder"),
    ),
    heads={
        "text_to_text": Head(
            "T5ForConditionalGeneration",
            weight("heads.tokens.matrix", "lm_head.weight"),
            settings={"softcap": None},
            options=(Same("tie_head", "tie_word_embeddings", True),),
            copies=dict.fromkeys(
                ("lm_head.weight", *(f"{stack}.embed_tokens.weight" for stack in _STACKS)),
                "shared.weight",
            ),
        )
    },
    directions={False: {}},
    rewrites=(AsT5(),),
    aliases={
        "head_dim": "d_kv",
        "hidden_size": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
    },
    harmless_keys=("n_positions",),
)

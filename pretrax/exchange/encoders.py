"""The tables of BERT and its relatives, and of XLNet."""

from dataclasses import replace

from pretrax.exchange.decoders import FEED_FORWARD, FINAL_NORM, QKV
from pretrax.exchange.family import CLASSIC_TRUNK, Family, Head
from pretrax.exchange.options import (
    Activation,
    AlbertEmbeddings,
    Defaults,
    Dropout,
    ModernBertWindows,
    OneOf,
    Option,
    RobertaPositions,
    Same,
    Segments,
    XLNetHeadDim,
)
from pretrax.exchange.rewrites import (
    ATTENTION,
    BLOCKS,
    EMBEDDINGS,
    AsXLNet,
    OppositeRotation,
    PositionsAfterPadding,
    PositionsFromZero,
)
from pretrax.exchange.tensors import Tensor, dense, norm, weight

_TIED = Same("tie_head", "tie_word_embeddings", True)
_ENCODER_ONLY = Defaults({"is_decoder": False, "is_encoder_decoder": False, "is_causal": False})
_WORDS = "embeddings.word_embeddings.weight"


def _masked(name: str, transform: str, normed: str, decoder: str, bias: str, words: str) -> Head:
    """The names are of its dense layer, its norm, its matrix, its bias and the embeddings."""
    copies = {f"{decoder}.weight": words}
    if bias != f"{decoder}.bias":
        copies[f"{decoder}.bias"] = bias
    return Head(
        name,
        tensors=(
            *dense("heads.tokens.transform", transform),
            *norm("heads.tokens.norm", normed),
            *weight("heads.tokens.matrix", f"{decoder}.weight"),
            *weight("heads.tokens.bias", bias),
        ),
        settings={"head_transform": True, "head_bias": True, "softcap": None},
        options=(_TIED,),
        copies=copies,
    )


def _with(head: Head, name: str = "", tensors: tuple[Tensor, ...] = (), **settings: object) -> Head:
    tensors, settings = head.tensors + tensors, head.settings | settings
    return replace(head, name=name or head.name, tensors=tensors, settings=settings)


def _bert_options(activation: str = "gelu") -> tuple[Option, ...]:
    return (
        Same("layers", "num_hidden_layers", 12),
        Same("width", "hidden_size"),
        Same("heads", "num_attention_heads"),
        Same("hidden_width", "intermediate_size"),
        Segments("segment_types", "type_vocab_size", 2),
        Same("norm_epsilon", "layer_norm_eps", 1e-12),
        Activation("hidden_act", activation),
        Dropout(
            {
                "hidden_dropout_prob": ("residual", "embedding"),
                "attention_probs_dropout_prob": ("attention",),
            }
        ),
        Defaults({"position_embedding_type": "absolute"}),
        _ENCODER_ONLY,
    )


_BERT_TRUNK = CLASSIC_TRUNK | {"embedding_norm": True}
_POSITIONS = Same("max_positions", "max_position_embeddings", 512)
_BERT_TABLES = (
    *weight(f"{EMBEDDINGS}.tokens", _WORDS),
    *weight(f"{EMBEDDINGS}.positions", "embeddings.position_embeddings.weight"),
    *weight(f"{EMBEDDINGS}.segments", "embeddings.token_type_embeddings.weight"),
    *norm(f"{EMBEDDINGS}.norm", "embeddings.LayerNorm"),
)
_BERT_BLOCKS = (
    *dense(f"{ATTENTION}.query", "encoder.layer.{}.attention.self.query"),
    *dense(f"{ATTENTION}.key", "encoder.layer.{}.attention.self.key"),
    *dense(f"{ATTENTION}.value", "encoder.layer.{}.attention.self.value"),
    *dense(f"{ATTENTION}.output", "encoder.layer.{}.attention.output.dense"),
    *norm(f"{BLOCKS}.attention_norm", "encoder.layer.{}.attention.output.LayerNorm"),
    *dense(f"{FEED_FORWARD}.up", "encoder.layer.{}.intermediate.dense"),
    *dense(f"{FEED_FORWARD}.down", "encoder.layer.{}.output.dense"),
    *norm(f"{BLOCKS}.feed_forward_norm", "encoder.layer.{}.output.LayerNorm"),
)
_BERT_MASKED = _masked(
    "BertForMaskedLM",
    "cls.predictions.transform.dense",
    "cls.predictions.transform.LayerNorm",
    "cls.predictions.decoder",
    "cls.predictions.bias",
    f"bert.{_WORDS}",
)

BERT = Family(
    "bert",
    "BertModel",
    "bert",
    _BERT_TRUNK,
    options=(*_bert_options(), _POSITIONS),
    tensors=(*_BERT_TABLES, *_BERT_BLOCKS, *dense("backbone.pooler", "pooler.dense")),
    heads={
        "masked_pairs": _with(
            _BERT_MASKED,
            "BertForPreTraining",
            dense("heads.sentence", "cls.seq_relationship"),
            pooler=True,
        ),
        "masked": _BERT_MASKED,
    },
    directions={False: {}},
    rewrites=(PositionsFromZero(),),
    trunk_has_pooler=True,
    # Google's multilingual checkpoints have these, and Transformers reads none.
    harmless_keys=(
        *("directionality", "pooler_fc_size", "pooler_num_attention_heads"),
        *("pooler_num_fc_layers", "pooler_size_per_head", "pooler_type"),
    ),
)

_ROBERTA_MASKED = _masked(
    "RobertaForMaskedLM",
    "lm_head.dense",
    "lm_head.layer_norm",
    "lm_head.decoder",
    "lm_head.bias",
    f"roberta.{_WORDS}",
)

ROBERTA = replace(
    BERT,
    model_type="roberta",
    trunk="RobertaModel",
    prefix="roberta",
    options=(*_bert_options(), RobertaPositions()),
    heads={"masked": _with(_ROBERTA_MASKED, activation="gelu")},
    rewrites=(PositionsAfterPadding(),),
)

_ALBERT_LAYER = "encoder.albert_layer_groups.{}.albert_layers.0"
_ALBERT_MASKED = _masked(
    "AlbertForMaskedLM",
    "predictions.dense",
    "predictions.LayerNorm",
    "predictions.decoder",
    "predictions.bias",
    f"albert.{_WORDS}",
)

ALBERT = Family(
    "albert",
    "AlbertModel",
    "albert",
    _BERT_TRUNK | {"share_layers": True},
    options=(
        *_bert_options("gelu_new"),
        _POSITIONS,
        AlbertEmbeddings("embedding_width", "embedding_size", 128),
        Defaults({"num_hidden_groups": 1, "inner_group_num": 1}),
    ),
    tensors=(
        *_BERT_TABLES,
        *dense("backbone.encoder.projection", "encoder.embedding_hidden_mapping_in"),
        *dense(f"{ATTENTION}.query", f"{_ALBERT_LAYER}.attention.query"),
        *dense(f"{ATTENTION}.key", f"{_ALBERT_LAYER}.attention.key"),
        *dense(f"{ATTENTION}.value", f"{_ALBERT_LAYER}.attention.value"),
        *dense(f"{ATTENTION}.output", f"{_ALBERT_LAYER}.attention.dense"),
        *norm(f"{BLOCKS}.attention_norm", f"{_ALBERT_LAYER}.attention.LayerNorm"),
        *dense(f"{FEED_FORWARD}.up", f"{_ALBERT_LAYER}.ffn"),
        *dense(f"{FEED_FORWARD}.down", f"{_ALBERT_LAYER}.ffn_output"),
        *norm(f"{BLOCKS}.feed_forward_norm", f"{_ALBERT_LAYER}.full_layer_layer_norm"),
        *dense("backbone.pooler", "pooler"),
    ),
    heads={
        "masked_pairs": _with(
            _ALBERT_MASKED,
            "AlbertForPreTraining",
            dense("heads.sentence", "sop_classifier.classifier"),
            pooler=True,
        ),
        "masked": _ALBERT_MASKED,
    },
    directions={False: {}},
    rewrites=(PositionsFromZero(),),
    trunk_has_pooler=True,
    # The released checkpoints have these, and Transformers reads none.
    harmless_keys=(
        *("down_scale_factor", "gap_size", "layers_to_keep"),
        *("net_structure_type", "num_memory_blocks"),
    ),
)

_ELECTRA_MASKED = _masked(
    "ElectraForMaskedLM",
    "generator_predictions.dense",
    "generator_predictions.LayerNorm",
    "generator_lm_head",
    "generator_lm_head.bias",
    f"electra.{_WORDS}",
)

ELECTRA = Family(
    "electra",
    "ElectraModel",
    "electra",
    _BERT_TRUNK,
    options=(*_bert_options(), _POSITIONS, Same("embedding_width", "embedding_size", 128)),
    tensors=(
        *_BERT_TABLES,
        *dense("backbone.encoder.projection", "embeddings_project"),
        *_BERT_BLOCKS,
    ),
    heads={
        "detection": Head(
            "ElectraForPreTraining",
            tensors=(
                *dense("heads.detector.transform", "discriminator_predictions.dense"),
                *dense("heads.detector.output", "discriminator_predictions.dense_prediction"),
            ),
            # For a new generator, after an import.
            settings=_ELECTRA_MASKED.settings | {"tie_head": True},
        ),
        "masked": _with(_ELECTRA_MASKED, activation="gelu"),
    },
    directions={False: {}},
    rewrites=(PositionsFromZero(),),
)

_MODERNBERT_MASKED = _masked(
    "ModernBertForMaskedLM",
    "head.dense",
    "head.norm",
    "decoder",
    "decoder.bias",
    "model.embeddings.tok_embeddings.weight",
)

MODERNBERT = Family(
    "modernbert",
    "ModernBertModel",
    "model",
    settings={
        "norm": "layer",
        "norm_weights": "scale",
        "norm_position": "pre",
        "embedding_norm": True,
        "skip_first_norm": True,
        "gated": True,
        "qk_norm": False,
        "positions": "rotary",
    },
    options=(
        Same("layers", "num_hidden_layers", 22),
        Same("width", "hidden_size", 768),
        Same("heads", "num_attention_heads", 12),
        Same("hidden_width", "intermediate_size", 1152),
        Same("max_positions", "max_position_embeddings", 8192),
        Same("norm_epsilon", "norm_eps", 1e-5),
        Same("attention_bias", "attention_bias", False),
        Same("feed_forward_bias", "mlp_bias", False),
        Activation("hidden_activation", "gelu"),
        ModernBertWindows(),
        Dropout(
            {
                "embedding_dropout": ("embedding",),
                "attention_dropout": ("attention",),
                "mlp_dropout": ("hidden",),
            }
        ),
        Defaults({"norm_bias": False, "rope_scaling": None}),
        _ENCODER_ONLY,
    ),
    tensors=(
        *weight(f"{EMBEDDINGS}.tokens", "embeddings.tok_embeddings.weight"),
        *norm(f"{EMBEDDINGS}.norm", "embeddings.norm"),
        *norm(f"{BLOCKS}.attention_norm", "layers.{}.attn_norm", first_layer=1),
        *dense(QKV, "layers.{}.attn.Wqkv"),
        *dense(f"{ATTENTION}.output", "layers.{}.attn.Wo"),
        *norm(f"{BLOCKS}.feed_forward_norm", "layers.{}.mlp_norm"),
        *dense((f"{FEED_FORWARD}.gate", f"{FEED_FORWARD}.up"), "layers.{}.mlp.Wi"),
        *dense(f"{FEED_FORWARD}.down", "layers.{}.mlp.Wo"),
        *norm(FINAL_NORM, "final_norm"),
    ),
    heads={
        "masked": replace(
            _MODERNBERT_MASKED,
            settings={"head_transform": True, "softcap": None},
            options=(
                _TIED,
                Same("head_bias", "decoder_bias", True),
                Same("feed_forward_bias", "classifier_bias", False),
                Activation("classifier_activation", "gelu"),
            ),
        )
    },
    directions={False: {}},
    rewrites=(OppositeRotation(),),
    harmless_keys=(
        *("classifier_pooling", "deterministic_flash_attn", "reference_compile"),
        *("repad_logits_with_grad", "sparse_prediction", "sparse_pred_ignore_index"),
        # The released checkpoints have these, and Transformers reads neither.
        *("layer_norm_eps", "position_embedding_type"),
    ),
)

_XLNET_HEAD = Head(
    "XLNetLMHeadModel",
    tensors=(
        *weight("heads.tokens.matrix", "lm_loss.weight"),
        *weight("heads.tokens.bias", "lm_loss.bias"),
    ),
    settings={"head_bias": True, "softcap": None},
    options=(_TIED,),
    copies={"lm_loss.weight": "transformer.word_embedding.weight"},
)

XLNET = Family(
    "xlnet",
    "XLNetModel",
    "transformer",
    CLASSIC_TRUNK | {"attention_bias": False, "positions": "relative", "relative_segments": True},
    options=(
        Same("layers", "n_layer", 24),
        Same("width", "d_model", 1024),
        Same("heads", "n_head", 16),
        Same("hidden_width", "d_inner", 4096),
        Same("norm_epsilon", "layer_norm_eps", 1e-12),
        Activation("ff_activation", "gelu"),
        Dropout(
            {"dropout": ("residual", "embedding", "attention", "hidden", "distances", "output")}
        ),
        OneOf("attn_type", ("bi", "uni")),
        XLNetHeadDim(),
        Defaults({"is_decoder": False, "is_encoder_decoder": False}),
        Defaults({"bi_data": False, "clamp_len": -1, "same_length": False}),
    ),
    tensors=(
        *weight(f"{EMBEDDINGS}.tokens", "word_embedding.weight"),
        *weight("heads.query", "mask_emb", leading=2),
        *weight(f"{ATTENTION}.query.kernel", "layer.{}.rel_attn.q", by_head=True),
        *weight(f"{ATTENTION}.key.kernel", "layer.{}.rel_attn.k", by_head=True),
        *weight(f"{ATTENTION}.value.kernel", "layer.{}.rel_attn.v", by_head=True),
        *weight(f"{ATTENTION}.output.kernel", "layer.{}.rel_attn.o", transposed=True, by_head=True),
        *weight(f"{ATTENTION}.positions.projection.kernel", "layer.{}.rel_attn.r", by_head=True),
        *weight(f"{ATTENTION}.positions.content_bias", "layer.{}.rel_attn.r_w_bias"),
        *weight(f"{ATTENTION}.positions.position_bias", "layer.{}.rel_attn.r_r_bias"),
        *weight(f"{ATTENTION}.segments.bias", "layer.{}.rel_attn.r_s_bias"),
        *weight(f"{ATTENTION}.segments.table", "layer.{}.rel_attn.seg_embed"),
        *norm(f"{BLOCKS}.attention_norm", "layer.{}.rel_attn.layer_norm"),
        *dense(f"{FEED_FORWARD}.up", "layer.{}.ff.layer_1"),
        *dense(f"{FEED_FORWARD}.down", "layer.{}.ff.layer_2"),
        *norm(f"{BLOCKS}.feed_forward_norm", "layer.{}.ff.layer_norm"),
    ),
    heads={"permutation": _XLNET_HEAD, "causal": _XLNET_HEAD},
    directions={False: {}, True: {"attn_type": "uni"}},
    rewrites=(AsXLNet(),),
    aliases={
        "n_token": "vocab_size",
        "hidden_size": "d_model",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    # The memory that a call returns, the span head, and a key that Transformers does not read.
    harmless_keys=(
        *("mem_len", "reuse_len", "use_mems_eval", "use_mems_train"),
        *("start_n_top", "end_n_top", "untie_r"),
    ),
)

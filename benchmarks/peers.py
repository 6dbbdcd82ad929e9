"""The Transformers counterpart of each preset: a model, and a function that gives its loss.

Each has a vocabulary padded to a multiple of 128, and computes logits at its targets only.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from step_speed import DOCUMENT_LENGTH, Shape
from torch.nn.attention.flex_attention import create_block_mask, create_mask

Peer = tuple[torch.nn.Module, Callable[[], torch.Tensor]]
MASK_ID = 4

hf.logging.set_verbosity_error()


def _pad_vocabulary(shape: Shape) -> int:
    return 128 * math.ceil(shape.vocabulary / 128)


def _create_batch(shape: Shape, target_rate: float = 0.15) -> tuple[torch.Tensor, ...]:
    """Return token ids, their segment ids, and the indices of the targets in each sequence."""
    ids = torch.randint(6, shape.vocabulary, (shape.batch, shape.length))
    segments = (torch.arange(shape.length) >= shape.length // 2).long().repeat(shape.batch, 1)
    targets = torch.rand(ids.shape).argsort(dim=1)[:, : round(target_rate * shape.length)]
    return ids, segments, targets.contiguous()


def _gather_states(states: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return states.gather(1, indices[..., None].expand(-1, -1, states.shape[-1]))


def _compute_cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


def _create_sparse_mask(shape: Shape, is_visible: Callable) -> tuple[str, Any]:
    """Return the fastest attention implementation for `is_visible`, and its precomputed mask."""
    sizes = (None, None, shape.length, shape.length)
    if torch.cuda.is_available():
        return "flex_attention", create_block_mask(is_visible, *sizes, device="cuda")
    return "sdpa", create_mask(is_visible, *sizes, device="cpu")


def _get_common_settings(shape: Shape) -> dict[str, Any]:
    return {
        "vocab_size": _pad_vocabulary(shape),
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_dim or 4 * shape.width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "max_position_embeddings": shape.length,
    }


def _get_bert_settings(shape: Shape) -> dict[str, Any]:
    dropout_names = ("hidden_dropout_prob", "attention_probs_dropout_prob")
    return _get_common_settings(shape) | dict.fromkeys(dropout_names, shape.dropout)


def _create_xlnet_model(shape: Shape, **settings: Any) -> torch.nn.Module:
    config = hf.XLNetConfig(
        vocab_size=_pad_vocabulary(shape),
        d_model=shape.width,
        d_inner=4 * shape.width,
        n_layer=shape.layers,
        n_head=shape.heads,
        dropout=shape.dropout,
        **settings,
    )
    return hf.XLNetLMHeadModel(config)


def create_gpt2(shape: Shape) -> Peer:
    config = hf.GPT2Config(
        vocab_size=_pad_vocabulary(shape),
        n_positions=shape.length,
        n_embd=shape.width,
        n_layer=shape.layers,
        n_head=shape.heads,
        resid_pdrop=shape.dropout,
        embd_pdrop=shape.dropout,
        attn_pdrop=shape.dropout,
        activation_function="gelu_pytorch_tanh",  # fused, and faster than the default
        use_cache=False,
    )
    model = hf.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # the warning about its default would break the compiled graph
    return model, _create_causal_loss(model, shape)


def create_modern(shape: Shape) -> Peer:
    implementation = "sdpa"
    mask = None
    if shape.isolate_documents:

        def is_visible(row: Any, head: Any, query: Any, key: Any) -> torch.Tensor:
            return (key <= query) & (key // DOCUMENT_LENGTH == query // DOCUMENT_LENGTH)

        implementation, mask = _create_sparse_mask(shape, is_visible)
    settings = _get_common_settings(shape) | {"attn_implementation": implementation}
    model = hf.NanoChatForCausalLM(hf.NanoChatConfig(**settings, use_cache=False))
    return model, _create_causal_loss(model, shape, mask)


def _create_causal_loss(model: Any, shape: Shape, mask: Any = None) -> Callable[[], torch.Tensor]:
    ids, _, _ = _create_batch(shape)
    if mask is None:
        # While compiling, Transformers cannot tell that no sequence is packed, and would replace
        # FlashAttention's causal flag with a dense mask.
        hf.AttentionInterface.register("causal_sdpa", hf.AttentionInterface()["sdpa"])
        model.config._attn_implementation = "causal_sdpa"
    return lambda: model(input_ids=ids, attention_mask=mask, labels=ids).loss


def create_bert(shape: Shape) -> Peer:
    model = hf.BertForPreTraining(hf.BertConfig(**_get_bert_settings(shape)))
    ids, segments, targets = _create_batch(shape)
    inputs = ids.scatter(1, targets, MASK_ID)
    labels = ids.gather(1, targets)
    sentence_labels = torch.randint(2, (shape.batch,))

    def compute_loss() -> torch.Tensor:
        output = model.bert(input_ids=inputs, token_type_ids=segments)
        states = _gather_states(output.last_hidden_state, targets)
        logits, sentence_logits = model.cls(states, output.pooler_output)
        sentence_loss = _compute_cross_entropy(sentence_logits, sentence_labels)
        return _compute_cross_entropy(logits, labels) + sentence_loss

    return model, compute_loss


def create_modernbert(shape: Shape) -> Peer:
    """Create ModernBERT with FlashAttention in its global layers, and FlexAttention in the rest."""
    config = hf.ModernBertConfig(**_get_common_settings(shape), pad_token_id=None)
    model = hf.ModernBertForMaskedLM(config)
    implementation, window_mask = _create_sparse_mask(
        shape, lambda row, head, query, key: (query - key).abs() <= config.local_attention // 2
    )
    window_config = copy.copy(model.config)
    window_config._attn_implementation = implementation
    for layer, layer_type in zip(model.model.layers, config.layer_types, strict=True):
        if layer_type == "sliding_attention":
            layer.attn.config = window_config
    masks = {"full_attention": None, "sliding_attention": window_mask}
    ids, _, targets = _create_batch(shape, target_rate=0.3)
    inputs = ids.scatter(1, targets, MASK_ID)
    labels = ids.gather(1, targets)

    def compute_loss() -> torch.Tensor:
        states = model.model(input_ids=inputs, attention_mask=masks).last_hidden_state
        logits = model.decoder(model.head(_gather_states(states, targets)))
        return _compute_cross_entropy(logits, labels)

    return model, compute_loss


def create_xlnet(shape: Shape) -> Peer:
    """Create XLNet, with its query stream at the targets only."""
    model = _create_xlnet_model(shape)
    ids, segments, targets = _create_batch(shape, target_rate=1 / 6)
    ranks = torch.zeros(ids.shape).scatter(1, targets, 1 + torch.rand(targets.shape))
    batch = {
        "input_ids": ids,
        "token_type_ids": segments,
        "perm_mask": ((ranks[:, :, None] <= ranks[:, None, :]) & (ranks[:, None, :] > 0)).float(),
        "target_mapping": torch.nn.functional.one_hot(targets, shape.length).float(),
        "labels": ids.gather(1, targets),
    }
    return model, lambda: model(**batch, use_mems=False).loss


def create_electra(shape: Shape) -> Peer:
    """Create ELECTRA's joint step. Transformers has only its two networks."""
    generator_shape = shape._replace(
        width=round(shape.width * shape.generator_size),
        heads=round(shape.heads * shape.generator_size),
    )
    generator_config, discriminator_config = (
        hf.ElectraConfig(**_get_bert_settings(each), embedding_size=shape.width)
        for each in (generator_shape, shape)
    )
    generator = hf.ElectraForMaskedLM(generator_config)
    discriminator = hf.ElectraForPreTraining(discriminator_config)
    discriminator.electra.embeddings = generator.electra.embeddings
    ids, segments, targets = _create_batch(shape)
    inputs = ids.scatter(1, targets, MASK_ID)
    labels = ids.gather(1, targets)

    def compute_loss() -> torch.Tensor:
        states = generator.electra(inputs, token_type_ids=segments).last_hidden_state
        hidden = generator.generator_predictions(_gather_states(states, targets))
        logits = generator.generator_lm_head(hidden).float()
        gumbel_noise = -torch.log(-torch.log(torch.rand_like(logits)))
        corrupted = ids.scatter(1, targets, (logits.detach() + gumbel_noise).argmax(-1))
        detected = discriminator(corrupted, token_type_ids=segments, labels=corrupted != ids)
        return _compute_cross_entropy(logits, labels) + 50 * detected.loss

    return torch.nn.ModuleList([generator, discriminator]), compute_loss


def create_transformer_xl(shape: Shape) -> Peer:
    """Create one-directional XLNet with memory, which is Transformer-XL's network."""
    model = _create_xlnet_model(shape, attn_type="uni", mem_len=shape.length, ff_activation="relu")
    ids, _, _ = _create_batch(shape)
    memory = [torch.zeros(shape.length, shape.batch, shape.width) for _ in range(shape.layers)]

    def compute_loss() -> torch.Tensor:
        output = model(input_ids=ids, labels=ids.roll(-1, 1), mems=list(memory), use_mems=True)
        memory[:] = [layer.contiguous() for layer in output.mems]
        return output.loss

    return model, compute_loss


def create_train_step(preset: str, shape: Shape, compiled: bool) -> Callable[[], torch.Tensor]:
    """Return a function that takes one step of `preset`'s counterpart, and returns the loss."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.device(device):
        model, compute_loss = globals()[f"create_{preset}"](shape)
    if compiled:
        compute_loss = torch.compile(compute_loss, dynamic=False)
    optimizers = _create_optimizers(model.train(), uses_muon=preset == "modern")

    def take_step() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = compute_loss()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        return loss.detach()

    return take_step


def _create_optimizers(model: Any, uses_muon: bool) -> list[torch.optim.Optimizer]:
    if not uses_muon:
        return [torch.optim.AdamW(model.parameters(), 1e-4, fused=True)]
    embeddings = [model.model.embed_tokens.weight, model.lm_head.weight]
    return [
        torch.optim.Muon(model.model.layers.parameters(), 1e-4),
        torch.optim.AdamW(embeddings, 1e-4, fused=True),
    ]

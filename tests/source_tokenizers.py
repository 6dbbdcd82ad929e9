"""Small tokenizers in the layouts of published ones, and the directories that hold them."""

import json

from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

SENTENCES = [
    f"{subject} {verb} the {thing}."
    for subject in ("The cat", "A sailor", "My aunt")
    for verb in ("carried", "painted", "found")
    for thing in ("basket", "lamp", "ladder")
]
CHAT_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|tool|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ bos_token + message.role + '\\n' + message.content + eos_token + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token + 'assistant\\n' }}{% endif %}"
)
CHAT_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "bos_token": "<|im_start|>",
    "eos_token": "<|im_end|>",
    "pad_token": "<|im_end|>",
    "additional_special_tokens": ["<|tool|>"],
    "chat_template": CHAT_TEMPLATE,
}


def build_chat_tokenizer():
    """Return a byte-level BPE whose first ids are CHAT_TOKENS."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=CHAT_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(SENTENCES, trainer)
    return tokenizer


def build_llama_tokenizer():
    """Return a BPE in Llama 2's layout: it prepends a space and <s>, and has no pre-tokenizer."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(
        vocab_size=150,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=[chr(code) for code in (10, *range(33, 127))],
        show_progress=False,
    )
    tokenizer.train_from_iterator(SENTENCES, trainer)
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("\u2581", " "), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 1)]
    )
    return tokenizer


def write_directory(directory, tokenizer=None, **json_files):
    """Write `tokenizer`, and NAME.json for each keyword, to `directory`. Return `directory`."""
    directory.mkdir(exist_ok=True)
    if tokenizer is not None:
        tokenizer.save(str(directory / "tokenizer.json"))
    for name, content in json_files.items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    return directory

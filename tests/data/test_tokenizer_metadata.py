"""Roles, templates and generation configs that come from a tokenizer's source."""

import re

import huggingface_hub
import pytest
from corpus_tools import BYTES, whole_store
from hypothesis import given, strategies
from source_tokenizers import (
    CHAT_CONFIG,
    CHAT_TEMPLATE,
    CHAT_TOKENS,
    build_chat_tokenizer,
    build_llama_tokenizer,
    write_directory,
)

from pretrax.data import texts
from pretrax.data.chat import render_chat
from pretrax.data.corpus import prepare
from pretrax.data.framing import Frame
from pretrax.data.generation_config import (
    adapt_generation_config,
    check_generation_config,
    get_stop_ids,
)
from pretrax.data.serialized_tokenizer import SerializedTokenizer
from pretrax.data.settings import DataSettings
from pretrax.data.tokenizer import (
    add_special_tokens,
    load_tokenizer,
    planned_vocabulary,
    tokenizer_digest,
    vocabulary_of,
    with_controls,
)
from pretrax.data.tokenizer_metadata import get_metadata
from pretrax.errors import PretraxError

CHAT = build_chat_tokenizer()
LLAMA = build_llama_tokenizer()
END_OF_TEXT, IM_START, IM_END, TOOL = range(4)


def load_chat_tokenizer(directory, **json_files):
    files = {"tokenizer_config": CHAT_CONFIG} | json_files
    return load_tokenizer(write_directory(directory, CHAT, **files))


@pytest.mark.parametrize(
    "json_files",
    [
        {"tokenizer_config": {"eos_token": "<|im_end|>"}},
        {"special_tokens_map": {"eos_token": {"content": "<|im_end|>", "lstrip": False}}},
        {"generation_config": {"eos_token_id": [IM_END, END_OF_TEXT]}},
        {"tokenizer_config": {}, "config": {"eos_token_id": IM_END, "pad_token_id": -1}},
    ],
)
def test_declared_eos_takes_precedence_over_a_known_name(tmp_path, json_files):
    write_directory(tmp_path, CHAT, **json_files)
    for path in (tmp_path, tmp_path / "tokenizer.json"):
        assert vocabulary_of(load_tokenizer(path)).eos == IM_END
    assert vocabulary_of(CHAT).eos == END_OF_TEXT


def test_store_ends_documents_with_the_declared_eos_and_has_no_other_control_id(tmp_path):
    source = texts([" ".join(CHAT_TOKENS)])
    *bare_ids, bare_eos = whole_store(source, CHAT).tokens
    *ids, eos = whole_store(source, load_chat_tokenizer(tmp_path)).tokens
    assert (bare_eos, eos) == (END_OF_TEXT, IM_END)
    assert ids == bare_ids
    assert min(ids) >= len(CHAT_TOKENS)


def test_metadata_that_changes_no_store_keeps_the_digest(tmp_path):
    config = CHAT_CONFIG | {"eos_token": "<|endoftext|>"}
    tokenizer = load_chat_tokenizer(tmp_path, tokenizer_config=config)
    assert tokenizer_digest(tokenizer) == tokenizer_digest(CHAT)


def test_serialized_files_restore_the_metadata_and_the_fingerprint_covers_it(tmp_path):
    tokenizer = with_controls(load_chat_tokenizer(tmp_path / "source"), mask=True, sentinels=True)
    serialized = SerializedTokenizer.from_tokenizer(tokenizer)
    serialized.write_files(tmp_path / "run")
    restored = SerializedTokenizer.read_files(tmp_path / "run").to_tokenizer()
    for loaded in (restored, load_tokenizer(tmp_path / "run" / "tokenizer.json")):
        assert get_metadata(loaded).chat_templates == {"default": CHAT_TEMPLATE}
        assert vocabulary_of(loaded) == vocabulary_of(tokenizer)
    (tmp_path / "run" / "tokenizer_metadata.json").unlink()
    incomplete = SerializedTokenizer.read_files(tmp_path / "run")
    assert incomplete.compute_sha256() != serialized.compute_sha256()


def test_hub_tokenizer_records_its_commit(tmp_path, monkeypatch):
    snapshot = write_directory(tmp_path / ("5" * 40), CHAT, tokenizer_config=CHAT_CONFIG)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(snapshot))
    tokenizer = load_tokenizer("someone/chat@v2")
    assert get_metadata(tokenizer).hub_source == f"someone/chat@{'5' * 40}"
    assert vocabulary_of(tokenizer).eos == IM_END


@pytest.mark.parametrize(
    ("json_files", "message"),
    [
        ({"tokenizer_config": {"auto_map": {"AutoTokenizer": ["a.B", None]}}}, "sets auto_map"),
        ({"special_tokens_map": {"word_splitter": "mecab"}}, "sets word_splitter"),
        ({"generation_config": {"forced_decoder_ids": [[1, 2]]}}, "sets forced_decoder_ids"),
        ({"generation_config": {"repetition_penalty": 0}}, "repetition_penalty=0"),
        ({"added_tokens": {"<new>": 999}}, "'<new>' the id 999"),
        ({"tokenizer_config": {"added_tokens_decoder": [1]}}, "Transformers does not write"),
        ({"tokenizer_config": []}, "does not hold a JSON object"),
    ],
)
def test_unsupported_entry_is_refused_by_name(tmp_path, json_files, message):
    with pytest.raises(PretraxError, match=re.escape(message)):
        load_chat_tokenizer(tmp_path, **json_files)


def test_training_adds_its_eos_to_the_stop_ids_and_drops_unsupported_rules(tmp_path):
    generation_config = {"eos_token_id": TOOL, "no_repeat_ngram_size": 3, "min_length": 0}
    tokenizer = load_chat_tokenizer(tmp_path, generation_config=generation_config)
    assert get_stop_ids(tokenizer, IM_END) == [TOOL]
    with pytest.raises(PretraxError, match="sets no_repeat_ngram_size=3, which"):
        check_generation_config(tokenizer, IM_END)
    adapt_generation_config(tokenizer, IM_END)
    expected = {"eos_token_id": [TOOL, IM_END], "min_length": 0}
    assert get_metadata(tokenizer).generation_config == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{{ messages.append(1) }}", "unsafe"),
        (None, "no default chat template"),
    ],
)
def test_template_error_names_its_cause(tmp_path, template, message):
    tokenizer = load_chat_tokenizer(tmp_path, tokenizer_config={"chat_template": template})
    with pytest.raises(PretraxError, match=message):
        render_chat(tokenizer, [("system", "Be brief.")])


@pytest.mark.parametrize("kind", ["bpe", "loaded"])
def test_declared_special_token_is_whole_in_a_prompt_and_absent_from_the_corpus(tmp_path, kind):
    name = "bpe" if kind == "bpe" else write_directory(tmp_path, BYTES)
    source = texts(["[E1] a cat [/E1]"])
    settings = DataSettings(
        train=source, valid=source, tokenizer=name, vocab_size=262, special_tokens="[E1],[/E1]"
    )
    corpus = prepare(settings)
    assert Frame(corpus.tokenizer).ids(["[E1][/E1][SEP]"]) == [[262, 263, 3]]
    assert corpus.valid.tokens.max() < 262
    vocabulary = vocabulary_of(with_controls(corpus.tokenizer, mask=True, sentinels=True))
    assert vocabulary == planned_vocabulary(settings, mask=True, sentinels=True)


def test_declared_special_token_takes_no_role_and_replaces_no_ordinary_token():
    before = vocabulary_of(CHAT)
    after = vocabulary_of(add_special_tokens(CHAT, ["[EOS]", "<pad>", "<|tool|>"]))
    assert (after.size, after.eos, after.pad) == (before.size + 2, before.eos, before.pad)
    with pytest.raises(PretraxError, match="'a', which is already an ordinary token"):
        add_special_tokens(CHAT, ["a"])


@pytest.mark.parametrize("frame", [Frame(CHAT), Frame(LLAMA)], ids=["bytes", "llama"])
@given(
    context=strategies.text("the car\n", min_size=1),
    continuations=strategies.lists(strategies.text("the car\n"), min_size=1, max_size=3),
)
def test_continuations_are_encoded_with_their_context(frame, context, continuations):
    sequences, start = frame.encode_continuations(context, continuations)
    assert [frame.tokenizer.decode(ids) for ids in sequences] == [
        context + text for text in continuations
    ]
    assert len({tuple(ids[:start]) for ids in sequences}) == 1
    assert context.startswith(frame.tokenizer.decode(sequences[0][:start]))


def test_continuation_that_merges_with_its_context_starts_at_the_merged_token():
    frame = Frame(LLAMA)
    sequences, start = frame.encode_continuations("The cat found th", ["e lamp", " lamp"])
    assert frame.tokenizer.decode(sequences[0][:start]) == "The cat found"
    assert frame.tokenizer.id_to_token(sequences[0][start]) == "\u2581the"


@pytest.mark.parametrize("tokenizer", [CHAT, LLAMA], ids=["bytes", "llama"])
def test_spaced_words_have_the_ids_of_the_whole_sentence(tokenizer):
    frame = Frame(tokenizer)
    words = frame.ids(["The"]) + frame.encode_spaced_words(["cat", "found", "zebras"])
    assert [index for ids in words for index in ids] == frame.ids(["The cat found zebras"])[0]

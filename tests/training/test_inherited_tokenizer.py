"""The tokenizer of a run that resumes, continues another run or is fine-tuned."""

import shutil
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from source_tokenizers import (
    CHAT_CONFIG,
    build_chat_tokenizer,
    build_llama_tokenizer,
    write_directory,
)
from support import random_run, row_of, small_config
from tokenizers import normalizers

from pretrax.data.framing import Frame
from pretrax.data.tasks.items import Item
from pretrax.data.tokenizer import load_tokenizer, vocabulary_of, with_controls
from pretrax.data.tokenizer_metadata import get_metadata
from pretrax.errors import PretraxError
from pretrax.evaluation.filling import _encode_masked_text
from pretrax.objectives.tasks.responses import Responses
from pretrax.objectives.tasks.tagging import encode_words
from pretrax.training.inherited_tokenizer import frame_for_pretraining, load_inherited_tokenizer
from pretrax.training.run_folder import RunFolder
from pretrax.training.warm_start import _append_mean_rows

BOS, EOS = 1, 2


@pytest.fixture
def llama_directory(tmp_path):
    config = {"bos_token": "<s>", "eos_token": "</s>"}
    return write_directory(tmp_path / "source", build_llama_tokenizer(), tokenizer_config=config)


def test_stored_tokenizer_is_compared_with_its_source_only_if_that_exists(
    tmp_path, corpus, llama_directory
):
    name = str(llama_directory)
    run = RunFolder(random_run(tmp_path / "run", corpus | {"data.tokenizer": name}))
    assert vocabulary_of(load_inherited_tokenizer(run, name)).bos == BOS

    lowercasing = build_llama_tokenizer()
    lowercasing.normalizer = normalizers.Lowercase()
    write_directory(llama_directory, lowercasing)
    with pytest.raises(PretraxError, match="not the tokenizer"):
        load_inherited_tokenizer(run, name)

    shutil.rmtree(llama_directory)
    assert vocabulary_of(load_inherited_tokenizer(run, name)).bos == BOS
    (run.path / "tokenizer_metadata.json").unlink()
    with pytest.raises(PretraxError, match="not the tokenizer"):
        run.tokenizer()


def test_continued_run_inherits_the_metadata_and_appends_declared_tokens(tmp_path, corpus):
    source = write_directory(
        tmp_path / "source", build_chat_tokenizer(), tokenizer_config=CHAT_CONFIG
    )
    settings = corpus | {"data.tokenizer": str(source)}
    first = random_run(tmp_path / "first", settings)
    shutil.rmtree(source)
    settings |= {"train.init_from": str(first), "data.special_tokens": "[E1]"}
    second = RunFolder(random_run(tmp_path / "second", settings)).tokenizer()
    assert second.token_to_id("[E1]") == RunFolder(first).tokenizer().get_vocab_size()
    assert second.id_to_token(vocabulary_of(second).eos) == "<|im_end|>"
    assert get_metadata(second).chat_templates == {"default": CHAT_CONFIG["chat_template"]}


@pytest.mark.parametrize("mask", [False, True])
def test_masked_text_has_no_stray_space_token(mask):
    tokenizer = with_controls(build_chat_tokenizer(), mask=mask)
    frame = Frame(tokenizer)
    ids, indices = _encode_masked_text(frame, "The [mask] found", vocabulary_of(tokenizer).mask)
    expected = frame.ids(["The found"])[0]
    assert np.delete(ids, indices).tolist() == expected
    assert indices.tolist() == [len(frame.ids(["The"])[0])]


def test_causal_model_reads_bos_before_each_document_in_training_and_in_prompts(llama_directory):
    tokenizer = load_tokenizer(llama_directory)
    objective = small_config().build_objective(vocabulary_of(tokenizer))
    example, _ = objective.prepare(row_of([7, 8, EOS, 9, EOS, 7]), jax.random.key(0))
    assert example.inputs.tolist() == [7, 8, BOS, 9, BOS]
    assert example.targets.ids.tolist() == [8, EOS, 9, EOS, 7]
    stored = frame_for_pretraining(tokenizer, objective, source=None)
    for texts in (["The cat"], ["The cat", "found"]):
        assert stored.encode(*texts).ids == tokenizer.encode(*texts).ids


def test_tagged_words_have_the_ids_of_their_sentence(llama_directory):
    tokenizer = load_tokenizer(llama_directory)
    objective = small_config().build_objective(vocabulary_of(tokenizer))
    words = ("The", "cat", "found", "the")
    [encoding] = encode_words([Item("row 1", words)], Frame(tokenizer), objective)
    [example] = encoding.examples
    assert example.tokens.tolist() == tokenizer.encode(" ".join(words)).ids
    assert example.marks.sum() == len(words)


def test_new_token_rows_are_distinct_and_do_not_outrank_the_learned_ones():
    table = np.random.default_rng(0).normal(-3, 0.1, (50, 16)).astype(np.float32)
    extended = np.asarray(_append_mean_rows(jnp.asarray(table), 2))
    logits = extended @ np.ones(16)
    np.testing.assert_array_equal(extended[:50], table)
    assert logits[:50].min() < logits[50:].min() < logits[50:].max() < logits[:50].max()


def test_run_without_metadata_ignores_the_files_beside_its_tokenizer(tmp_path, corpus):
    source = write_directory(tmp_path / "source", build_chat_tokenizer())
    name = str(source / "tokenizer.json")
    run = RunFolder(random_run(tmp_path / "run", corpus | {"data.tokenizer": name}))
    (source / "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["a", null]}}')
    assert load_inherited_tokenizer(run, name).get_vocab() == run.tokenizer().get_vocab()


def test_earlier_responses_are_learned_if_the_template_renders_the_last_one_differently(tmp_path):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if loop.last and m.role == 'assistant' %}found {% endif %}"
        "{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    config = CHAT_CONFIG | {"chat_template": template}
    source = write_directory(tmp_path, build_chat_tokenizer(), tokenizer_config=config)
    tokenizer = load_tokenizer(source)
    messages = (("user", "The"), ("assistant", "The cat"), ("user", "the"))
    objective = SimpleNamespace(vocabulary=vocabulary_of(tokenizer))
    item = Item("row 1", (), "the cat", messages)
    ids, responses = Responses._encode_messages(objective, item, Frame(tokenizer))
    learned = [tokenizer.decode(ids[each], skip_special_tokens=False) for each in responses]
    assert learned == ["The cat<|im_end|>", "found the cat<|im_end|>"]

import subprocess
import sys

import huggingface_hub
import pytest
from corpus_tools import BYTES, articles, whole_store
from tokenizers import Tokenizer, models, pre_tokenizers

from pretrax.data import texts, tokenizer_training
from pretrax.data.corpus import prepare
from pretrax.data.settings import CONTROL_TOKENS, SUBWORD_KINDS, DataSettings
from pretrax.data.tokenizer import (
    load_tokenizer,
    planned_vocabulary,
    tokenizer_digest,
    vocabulary_of,
    with_controls,
)
from pretrax.data.tokenizer_training import train_tokenizer
from pretrax.data.vocabulary import Vocabulary
from pretrax.errors import PretraxError

SCRIPTS = "й и が か ö o 한국어 Word"
each_kind = pytest.mark.parametrize("kind", SUBWORD_KINDS)


def trained(kind, sample, **settings):
    return train_tokenizer(DataSettings(tokenizer=kind, **settings), sample)


def word_level(words, special):
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(special)
    return tokenizer


def reloaded(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"))
    return load_tokenizer(folder)


@each_kind
@pytest.mark.parametrize("size", [262, 300])
def test_a_trained_tokenizer_has_the_planned_vocabulary(kind, size):
    sample = [*articles(20), " ".join(map(str, range(3000)))]
    tokenizer = trained(kind, sample, vocab_size=size)
    assert [tokenizer.id_to_token(index) for index in range(6)] == list(CONTROL_TOKENS)
    planned = planned_vocabulary(DataSettings(tokenizer=kind, vocab_size=size))
    assert vocabulary_of(tokenizer) == planned == Vocabulary(size)


@each_kind
@pytest.mark.parametrize("lowercase", [False, True])
def test_letters_survive(kind, lowercase):
    tokenizer = trained(kind, [SCRIPTS], lowercase=lowercase)
    expected = SCRIPTS.lower() if lowercase else SCRIPTS
    assert tokenizer.decode(tokenizer.encode(SCRIPTS).ids) == expected


@each_kind
def test_thousands_of_ideographs_give_no_unknown_token(kind):
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 3000)))
    assert 1 not in trained(kind, [text]).encode(text).ids


def test_wordpiece_short_of_room_keeps_the_commonest_letters_and_reports_the_rest(capsys):
    source = texts(["一二三四五六七八九十" * 3 + "甲乙"])
    corpus = prepare(DataSettings(train=source, valid=source, tokenizer="wordpiece", vocab_size=16))
    assert corpus.tokenizer.get_vocab_size() == 16
    assert corpus.summary()["train"]["unknown_rate"] == 2 / 32
    assert "room for 10 of the text's 12 letters" in capsys.readouterr().err


def test_training_gives_one_result_in_every_process():
    script = """
import hashlib, itertools
from pretrax.data.tokenizer_training import DataSettings, train_tokenizer
ties = [" ".join(map("".join, itertools.permutations("abcdefg", 4)))]
for kind in ("bpe", "wordpiece", "unigram"):
    tokenizer = train_tokenizer(DataSettings(tokenizer=kind, vocab_size=300), ties)
    print(hashlib.sha256(tokenizer.to_str().encode()).hexdigest())
"""
    outputs = {subprocess.check_output([sys.executable, "-c", script]) for _ in range(5)}
    assert len(outputs) == 1


def test_the_tokenizer_sees_all_of_a_small_training_text_and_none_of_the_held_out():
    source = texts(f"common {chr(0x430 + number)}" for number in range(24))
    summary = prepare(DataSettings(train=source, tokenizer="wordpiece")).summary()
    rates = {part: counts["unknown_rate"] for part, counts in summary.items()}
    assert rates == {"train": 0, "valid": 0.5, "test": 0.5}


def test_a_large_text_is_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr(tokenizer_training, "_sample_size", lambda _: 8)
    source = texts(chr(0x4E00 + number) for number in range(1024))
    tokenizer = prepare(DataSettings(train=source, valid=source, tokenizer="wordpiece")).tokenizer
    seen = sorted(ord(token) - 0x4E00 for token in tokenizer.get_vocab() if len(token) == 1)
    assert seen == list(range(0, 1024, 128))


@each_kind
def test_text_never_gives_a_control_id(kind, tmp_path):
    text = " ".join(CONTROL_TOKENS) + "".join(CONTROL_TOKENS)
    tokenizer = trained(kind, [text] * 50)
    assert min(reloaded(tokenizer, tmp_path).encode(text).ids) >= 6
    assert whole_store(texts([text]), tokenizer).tokens[:-1].min() >= 6


def test_control_tokens_that_are_pieces_of_the_model_are_broken_up(tmp_path):
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((letter, -5.0) for letter in "\u2581</s>a")]
    t5 = Tokenizer(models.Unigram(pieces, 0))
    t5.pre_tokenizer = pre_tokenizers.Metaspace()
    t5.add_special_tokens(["<unk>", "</s>"])
    once = reloaded(t5, tmp_path)
    twice = reloaded(once, tmp_path)
    assert twice.encode("a</s>").tokens == list("\u2581a</s>")
    assert twice.to_str() == once.to_str()


@pytest.mark.parametrize(
    ("special", "pad_cls_sep_mask_eos"),
    [
        ("[PAD] [CLS] [SEP] [MASK]", (2, 3, 4, 5, 4)),
        ("<s> <pad> </s> <mask>", (3, 2, 4, 5, 4)),
        ("<|endoftext|>", (2, 2, 2, None, 2)),
        ("<pad> [CLS] [SEP] [MASK]", (2, 3, 4, 5, 4)),
        ("<pad> </s> <extra_id_0>", (2, 3, 3, None, 3)),
        ("<s> </s>", (3, 2, 3, None, 3)),
        ("<|begin_of_text|> <|end_of_text|>", (3, 2, 3, None, 3)),
    ],
    ids=["bert", "roberta", "gpt2", "albert", "t5", "llama", "llama3"],
)
def test_roles_are_found_by_their_usual_names(special, pad_cls_sep_mask_eos):
    size = 2 + len(special.split())
    vocabulary = vocabulary_of(word_level(["a", "?"], special.split()))
    assert vocabulary == Vocabulary(
        size,
        *pad_cls_sep_mask_eos,
        special=tuple(range(1, size)),
        sentinels=(4,) * ("extra_id" in special),
    )


def test_missing_roles_are_appended(tmp_path):
    loaded = reloaded(word_level(["a", "?"], []), tmp_path)
    masked = with_controls(loaded, mask=True)
    assert vocabulary_of(loaded) == Vocabulary(3, 2, 2, 2, None, 2, (1, 2))
    assert vocabulary_of(masked) == Vocabulary(4, 2, 2, 2, 3, 2, (1, 2, 3))
    assert vocabulary_of(with_controls(masked, mask=True)) == vocabulary_of(masked)
    assert 3 not in masked.encode("[MASK]").ids
    assert tokenizer_digest(masked) == tokenizer_digest(loaded)


def test_a_loaded_tokenizer_neither_pads_nor_truncates(tmp_path):
    tokenizer = word_level(["a", "?"], ["</s>"])
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=8)
    assert reloaded(tokenizer, tmp_path).encode("a a a").ids == [0, 0, 0]


def test_ids_beyond_16_bits_survive():
    tokenizer = word_level([*map(str, range(70_001)), "?"], ["</s>"])
    store = whole_store(texts(["65535 65536 70000"]), tokenizer)
    assert store.tokens.tolist() == [65535, 65536, 70000, 70002]


def test_a_tokenizer_that_would_drop_text_is_refused():
    tokenizer = Tokenizer(models.BPE({"x": 0, "y": 1}, []))
    assert whole_store(texts(["xyx"]), tokenizer).tokens.tolist() == [0, 1, 0, 2]
    with pytest.raises(PretraxError, match="no token for some of the text"):
        whole_store(texts(["xzx"]), tokenizer)


def test_a_tokenizer_that_spells_text_with_a_control_token_is_refused():
    with pytest.raises(PretraxError, match="control id 2"):
        whole_store(texts(["a §"]), word_level(["a", "?", "§"], ["§", "</s>"]))


def test_a_name_that_is_no_file_goes_to_the_hub(tmp_path, monkeypatch):
    def download(name, revision, allow_patterns):
        if name == "someone/weights":
            return str(tmp_path / "weights")
        if name != "someone/bytes":
            raise OSError("404")
        BYTES.save(str(tmp_path / "tokenizer.json"))
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert planned_vocabulary(DataSettings(tokenizer="someone/bytes")) == Vocabulary(262)
    with pytest.raises(PretraxError, match="bpe, wordpiece, unigram"):
        load_tokenizer("word-piece")
    with pytest.raises(PretraxError, match=r"someone/weights has no tokenizer\.json"):
        load_tokenizer("someone/weights")
    with pytest.raises(PretraxError, match="No such file"):
        load_tokenizer(tmp_path / "missing.json")
    (tmp_path / "vocab.txt").write_text("a\nb\n")
    with pytest.raises(PretraxError, match=r"Give a tokenizer\.json"):
        load_tokenizer(tmp_path / "vocab.txt")


def test_words_that_are_too_rare_are_unknown():
    settings = DataSettings(tokenizer="words", lowercase=True, min_count=2)
    tokenizer = train_tokenizer(settings, ["Йод, йод, иод 中文中"])
    assert tokenizer.encode("ЙОД иод,中文").tokens == ["йод", "[UNK]", ",", "中", "[UNK]"]

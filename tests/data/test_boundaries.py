import itertools
import re
import tracemalloc

import numpy as np
import pytest
from corpus_tools import BYTES, articles, prose, spans, whole_store
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from pretrax.data import texts
from pretrax.data.pieces import LONGEST_PIECE, cut
from pretrax.data.settings import SUBWORD_KINDS, DataSettings
from pretrax.data.tokenizer_training import train_tokenizer


def sentencepiece_style(split):
    """As T5's when it splits at spaces, and as Llama's when it does not."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.BpeTrainer(
        vocab_size=70, special_tokens=["<unk>", "</s>"], show_progress=False
    )
    tokenizer.train_from_iterator(articles(50), trainer)
    if not split:
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
        )
    return tokenizer


@pytest.fixture(scope="module", params=[*SUBWORD_KINDS, "t5", "llama"])
def tokenizer(request):
    if request.param not in SUBWORD_KINDS:
        return sentencepiece_style(split=request.param == "t5")
    size = 80 if request.param == "wordpiece" else 280
    return train_tokenizer(DataSettings(tokenizer=request.param, vocab_size=size), articles(50))


def words(store, tokenizer=BYTES):
    return [word.strip() for word in spans(store, np.flatnonzero(store.word_starts), tokenizer)]


def sentences(store, tokenizer=BYTES):
    return [sentence.strip() for sentence in spans(store, store.sentences, tokenizer)]


runs = st.tuples(
    st.sampled_from(["word ", "x", " ", "\n", "a  b\n", "句子。"]),
    st.sampled_from([1, 7, 1999, 16_000, 50_000]),
)


@given(st.lists(runs, max_size=5), st.sampled_from([13, 4096, 130_000]))
def test_pieces_are_bounded_and_lose_nothing_however_the_text_arrives(parts, size):
    text = "".join(part * count for part, count in parts)
    fragments = [(text[start : start + size], False) for start in range(0, len(text), size)]
    pieces = list(cut([*fragments, ("", True)] * 2))
    assert pieces == list(cut([(text, True)])) * 2
    assert "".join(piece.text for piece in pieces) == text.strip() * 2
    assert all(0 < len(piece.text) <= LONGEST_PIECE for piece in pieces)
    assert sum(piece.first for piece in pieces) == (2 if text.strip() else 0)


@given(st.lists(runs, max_size=5), st.sampled_from([4096, 130_000]))
def test_long_whitespace_is_truncated_however_the_text_arrives(parts, size):
    text = "".join(part * count for part, count in parts)
    fragments = [(text[start : start + size], False) for start in range(0, len(text), size)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pretrax.data.pieces.MAX_WHITESPACE_PIECES", 1)
        pieces = list(cut([*fragments, ("", True)]))
        assert pieces == list(cut([(text, True)]))
    joined = "".join(piece.text for piece in pieces)
    assert joined.split() == text.split()
    assert max(map(len, re.findall(r"\s+", joined)), default=0) <= 2 * LONGEST_PIECE


@pytest.mark.parametrize("ending", ["", "world"])
def test_a_run_of_whitespace_is_read_in_constant_memory(ending):
    spaces = itertools.repeat((" " * 2**20, False), 64)
    tracemalloc.start()
    pieces = list(cut(itertools.chain([("hello", False)], spaces, [(ending, True)])))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "".join(piece.text for piece in pieces).split() == f"hello {ending}".split()
    assert peak_bytes < 8 * 2**20


def test_cutting_a_long_document_does_not_change_its_tokens(tokenizer):
    gaps = itertools.cycle([" ", "  ", "\n", " \n\n ", " -- ", "'s "])
    text = "".join(sentence + next(gaps) for sentence in prose(4000)).strip()
    assert whole_store(texts([text]), tokenizer).tokens[:-1].tolist() == tokenizer.encode(text).ids


def test_a_cut_neither_adds_nor_hides_a_sentence(tokenizer):
    expected = prose(4000)
    assert sentences(whole_store(texts([" ".join(expected)]), tokenizer), tokenizer) == expected


def test_a_word_of_several_tokens_starts_once(tokenizer):
    expected = " ".join(prose(300)).replace(".", "").split()
    store = whole_store(texts([" ".join(expected)]), tokenizer)
    assert len(store.tokens) > 1.5 * len(expected)
    assert words(store, tokenizer) == expected


@pytest.mark.parametrize(
    "expected",
    [
        ["Dr. Smith met J. K. Rowling at 3.30 today.", " Was it\nfun?", "\n\nTitle", "\n\nYes 😀."],
        ["А. П. Чехов жил в г. Москве.", " Он писал рассказы!", " Разве не так?"],
        ["北京是中国的首都。", "2016年全长112.7公里！", "你知道吗？"],
    ],
    ids=["english", "russian", "chinese"],
)
def test_sentences(expected):
    assert sentences(whole_store(texts(["".join(expected)]))) == [s.strip() for s in expected]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ёжик, иди домой", ["Ёжик", ",", "иди", "домой"]),
        (
            "我们喜欢音乐。今天 😀 very good",
            ["我们", "喜欢", "音乐", "。", "今天", "😀", "very", "good"],
        ),
    ],
)
def test_words(text, expected):
    assert words(whole_store(texts([text]))) == expected

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pretrax
from pretrax import PretraxError
from pretrax.data.corpus import prepare
from pretrax.data.packed_pairs import PackedPairs
from pretrax.data.selection import read_pairs
from pretrax.data.settings import DataSettings
from pretrax.data.sources import Source
from pretrax.data.store import TokenStore
from pretrax.data.vocabulary import Vocabulary

PAIRS = [
    ("Two men, one dog.", "Zwei Männer, ein Hund."),
    ('A "red" ship', "Ein rotes Schiff"),
    ("Go.", "Geh."),
]
TSV = "".join(f"{a}\t{b}\n" for a, b in PAIRS)
QUOTED = [tuple('"' + text.replace('"', '""') + '"' for text in pair) for pair in PAIRS]
FILES = {
    "header.tsv": f"en\tde\n{TSV}",
    "bare.tsv": TSV,
    "long.tsv": f"english_sentences_clean\tgerman_sentences_clean\n{TSV}",
    "tabs.txt": TSV,
    "titled.tsv": f"\ufeffMy pairs, second draft\n\nEnglish\tGerman\n{TSV}\n\t\nAlone\t\n".replace(
        "\n", "\r\n"
    ),
    "semicolons.csv": "target;source\n" + "".join(f"{b};{a}\n" for a, b in QUOTED),
    "pandas.csv": ",en,de\n" + "".join(f"{i},{a},{b}\n" for i, (a, b) in enumerate(QUOTED)),
    "hub.jsonl": "".join(json.dumps({"translation": {"en": a, "de": b}}) + "\n" for a, b in PAIRS),
}


def read(names, parallel=True):
    settings = DataSettings.parse("data", {"train": names, "parallel": parallel})
    source = Source.find(settings.train, "train", settings)
    return [(piece.text, piece.target) for piece in source.pieces(Counter())]


def written(folder, **files):
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
    return [str(folder / name) for name in files]


@pytest.mark.parametrize("name", FILES)
def test_tables_as_people_save_them(tmp_path, name):
    assert read(written(tmp_path, **{name: FILES[name]})) == PAIRS


def test_named_columns_parquet_and_aligned_files(tmp_path):
    sources, targets = zip(*PAIRS, strict=True)
    pq.write_table(pa.table({"de": targets, "topic": "abc", "en": sources}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", "EN, de") == PAIRS
    assert read([pretrax.texts(sources), pretrax.texts(targets)]) == PAIRS
    aligned = written(
        tmp_path, en="\n".join(["Alone", *sources, "", ""]), de="\n".join(["", *targets])
    )
    assert read(aligned) == PAIRS


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"en": "a\nb\nc\n", "de": "a\nb\n"}, "line 3, after .*de has ended"),
        ({"only.txt": "a, b\nc, d\n"}, "has no columns"),
        ({"three.tsv": "en\tde\tfr\na\tb\tc\n"}, "'en', 'de', 'fr', and a pair needs two"),
        ({"ragged.tsv": "en\tde\na\tb\na\tb\tc\n"}, "line 3 has 3 cells"),
        ({"numbers.jsonl": '{"en": "a", "de": 1}\n'}, "de is not text"),
    ],
)
def test_what_holds_no_pairs_is_refused(tmp_path, files, message):
    with pytest.raises(PretraxError, match=message):
        read(written(tmp_path, **files))


def test_pairs_are_held_out_whole_and_other_files_keep_their_direction(tmp_path):
    pairs = [(f"source {i // 2}", f"target {i}") for i in range(200)]
    train, valid = written(
        tmp_path,
        **{
            "a.tsv": "en\tde\n" + "".join(f"{a}\t{b}\n" for a, b in pairs),
            "b.csv": "DE,EN\nja,yes\n",
        },
    )
    settings = DataSettings(train=train, parallel=True, vocab_size=300, held_out=0.1)
    corpus = prepare(settings)

    def pairs_in(store):
        texts = corpus.tokenizer.decode_batch(
            [ids.tolist() for ids in np.split(store.tokens, store.documents[1:-1])]
        )
        return list(zip(texts[::2], texts[1::2], strict=True))

    parts = [pairs_in(store) for store in (corpus.train[0][0], corpus.valid, corpus.test)]
    assert sorted(sum(parts, [])) == sorted(pairs)  # noqa: RUF017
    assert sum(len({source for source, _ in part}) for part in parts) == 100
    assert read_pairs(corpus.partition.select("test")) == parts[2]
    assert pairs_in(prepare(settings.replace(valid=valid), corpus.tokenizer).valid) == [
        ("yes", "ja")
    ]


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=150))
def test_packing_holds_every_pair_once_and_beside_its_own_target(sizes):
    texts = [
        [[10 + 2 * i + side] * size]
        for i, pair in enumerate(sizes)
        for side, size in enumerate(pair)
    ]
    store, layout, found = TokenStore.from_ids(texts, eos=5), PackedPairs(Vocabulary(400), 16), []
    for row in (layout.read(store, index, None) for index in range(layout.count(store))):
        halves = list(zip(np.split(row.tokens, 2), np.split(row.documents, 2), strict=True))
        found += [
            [t[d == n].tolist() for t, d in halves] for n in range(1, row.documents.max() + 1)
        ]
    assert sorted(found) == [
        [[*source[:7], 5], [*target, 5][:8]]
        for (source,), (target,) in zip(texts[::2], texts[1::2], strict=True)
    ]

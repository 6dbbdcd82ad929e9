from corpus_tools import BYTES

from pretrax.data import texts
from pretrax.data.corpus import prepare
from pretrax.data.settings import DataSettings


def test_unpaired_surrogates_are_reported_as_replaced(tmp_path):
    path = tmp_path / "train.jsonl"
    path.write_text('{"text": "half of \\ud83d a pair"}\n')
    corpus = prepare(DataSettings(train=path, valid=texts(["Other text."])), BYTES)
    assert "; unpaired surrogates replaced: 1" in corpus.describe()

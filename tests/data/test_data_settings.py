import json
from pathlib import Path

import pytest
from corpus_tools import read

from pretrax.data import texts
from pretrax.data.settings import DataSettings
from pretrax.errors import PretraxError


@pytest.mark.parametrize(
    ("train", "mixture"),
    [
        (None, [(None, 1.0)]),
        (Path("a.txt"), [("a.txt", 1.0)]),
        (["a.txt", "b.txt"], [(("a.txt", "b.txt"), 1.0)]),
        ({"b.txt": 3, "a.txt": 1}, [("b.txt", 0.75), ("a.txt", 0.25)]),
        ([["b.txt", 0.2], ("a.txt", 0.2)], [("b.txt", 0.5), ("a.txt", 0.5)]),
    ],
)
def test_every_form_of_train_survives_json(train, mixture):
    settings = DataSettings(train=train)
    saved = json.dumps(settings.model_dump(mode="json"), sort_keys=True)
    assert DataSettings(**json.loads(saved)) == settings
    assert settings.mixture() == mixture


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"train": []}, "data.train cannot be"),
        ({"train": ("a.txt", 0.5)}, "data.train cannot be"),
        ({"train": ""}, "data.train cannot be"),
        ({"train": {"a": 0}}, "weight above 0"),
        ({"train": {"a": float("nan")}}, "weight above 0"),
        ({"train": [("a", 1), "b"]}, "weight above 0"),
        ({"valid": {"a": 1}}, "data.valid cannot be"),
        ({"encoding": "utf-9"}, "name an encoding"),
        ({"encoding": "base64"}, "name an encoding"),
        ({"vocab_size": 261}, "262 ids"),
        ({"length": 3}, "data.length cannot be 3"),
    ],
)
def test_bad_settings_are_refused_by_name(values, message):
    with pytest.raises(PretraxError, match=message):
        DataSettings.parse("data", values)


def test_an_iterable_is_named_by_its_content():
    assert DataSettings(train=(text for text in "ab")).train == texts(["a", "b"])
    assert texts(["a", "b"]) not in (texts(["ab"]), texts(["b", "a"]))


def test_an_iterable_ignores_the_field_and_encoding_of_files():
    given = ["Ёлка\r\nи ель", "中文"]
    assert read(texts(given), field="body", encoding="utf-16") == given


@pytest.mark.parametrize(
    ("given", "message"),
    [("one text", "as a str"), ({"a", "b"}, "as a set"), (["a", {"text": "b"}], "Item 1 .* dict")],
)
def test_an_iterable_of_other_things_is_refused(given, message):
    with pytest.raises(PretraxError, match=message):
        texts(given)


@pytest.mark.parametrize("value", ["[E1], [/E1],[E1]", ["[E1]", "[/E1]"]])
def test_special_tokens_are_a_list_or_a_comma_separated_string(value):
    assert DataSettings.parse("data", {"special_tokens": value}).special_tokens == ("[E1]", "[/E1]")


@pytest.mark.parametrize("value", ["1e8", 1e8, 100_000_000])
def test_vocab_size_above_the_limit_names_the_limit(value):
    with pytest.raises(PretraxError, match="100,000,000 is above the limit of 4,194,304"):
        DataSettings.parse("data", {"vocab_size": value})

"""Where sentences and words start, in characters."""

import re
from collections.abc import Iterable
from itertools import accumulate

import sentencex
from icu4py.breakers import SentenceBreaker, WordBreaker

_CYRILLIC = re.compile("[\u0400-\u04ff]")
UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
"""Thai and Lao, Myanmar, Khmer, kana and Han."""
_UNSPACED = re.compile(f"[{UNSPACED_SCRIPTS}]")


def sentence_starts(text: str) -> list[int]:
    """Each sentence's first visible character."""
    starts, position = [], 0
    for sentence in _sentences(text):
        if (sentence := sentence.strip()) and (start := text.find(sentence, position)) >= 0:
            starts.append(start)
            position = start + len(sentence)
    return starts


def has_unspaced_script(text: str) -> bool:
    return not text.isascii() and _UNSPACED.search(text) is not None


def word_starts(text: str) -> list[int]:
    """By ICU, which has dictionaries for the scripts that are written without spaces."""
    # Its own offsets count UTF-16 units, so they would slip at every emoji.
    return list(accumulate(map(len, WordBreaker(text, "und")), initial=0))


def _sentences(text: str) -> Iterable[str]:
    """sentencex knows abbreviations and wrapped lines. ICU does better on Chinese."""
    if _prevails(_UNSPACED, text):
        return SentenceBreaker(text, "und")
    return sentencex.segment("ru" if _prevails(_CYRILLIC, text) else "en", text)


def _prevails(script: re.Pattern[str], text: str) -> bool:
    sample = text[:: len(text) // 64 + 1]
    return not sample.isascii() and 3 * len(script.findall(sample)) > len(sample)

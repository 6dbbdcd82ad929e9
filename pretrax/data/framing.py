"""The markers, such as [CLS] and [SEP], that go round a text as they did in training."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Literal

from tokenizers import Encoding, Tokenizer, processors

from pretrax.data.examples import Example
from pretrax.data.tokenizer import for_corpus, for_prompts
from pretrax.data.vocabulary import Vocabulary
from pretrax.errors import PretraxError

Framing = Literal["first", "last", "causal", "ended", "bos"]
"""Where [CLS] stands. A causal model has none, and sums a text up at its last token.
An encoder that feeds a decoder reads texts that are `ended` by EOS. A causal model whose
vocabulary has a `bos` reads it before every text."""

TEMPLATES: dict[Framing | None, tuple[str, str]] = {
    None: ("$A", "$A $B"),
    "first": ("cls $A sep", "cls $A sep $B:1 sep:1"),
    "last": ("$A sep cls:2", "$A sep $B:1 sep:1 cls:2"),
    "causal": ("start $A", "start $A eos $B"),
    "ended": ("$A eos", "$A eos $B eos"),
    "bos": ("bos $A", "bos $A bos:1 $B:1"),
}


def framed(tokenizer: Tokenizer, vocabulary: Vocabulary, framing: Framing | None) -> Tokenizer:
    """A copy whose `encode` adds these markers, and no others."""
    ids = {"cls": vocabulary.cls, "sep": vocabulary.sep, "eos": vocabulary.eos}
    if framing == "causal":
        # In training, a document starts after an EOS, unless the tokenizer has a token for it.
        ids["start"] = (get_opening(tokenizer) or [vocabulary.eos])[0]
    if vocabulary.bos is not None:
        ids["bos"] = vocabulary.bos
    markers = [
        {"id": role, "ids": [index], "tokens": [tokenizer.id_to_token(index)]}
        for role, index in ids.items()
    ]
    copy = for_corpus(tokenizer)
    copy.post_processor = processors.TemplateProcessing(*TEMPLATES[framing], markers)
    return copy


def get_opening(tokenizer: Tokenizer) -> list[int]:
    """Return the ids that `tokenizer` puts before a text, such as BOS or [CLS]."""
    single = [token for token, _ in _read_templates(tokenizer)[1]]
    return single[: single.index(None)]  # type: ignore[return-value]


def count_common_prefix(*sequences: Sequence[int]) -> int:
    """Return the number of leading ids that all `sequences` share."""
    for index, ids in enumerate(zip(*sequences, strict=False)):
        if len(set(ids)) > 1:
            return index
    return min(map(len, sequences))


class Frame:
    """Encodes prompts and task text, and puts markers round ids that may have been cut since."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = for_prompts(tokenizer)
        self._templates = _read_templates(tokenizer)
        self.opening = get_opening(tokenizer)
        """The markers before a text."""

    def markers(self, texts: int = 1) -> int:
        return len(self._templates[texts]) - texts

    def encodings(self, texts: Sequence[str]) -> list[Encoding]:
        """Without markers."""
        try:
            return self.tokenizer.encode_batch(list(texts), add_special_tokens=False)
        except Exception as error:  # tokenizers raises nothing narrower
            raise PretraxError(f"This run's tokenizer cannot read the text: {error}.") from error

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        chunks = (texts[start : start + 4096] for start in range(0, len(texts), 4096))
        return [encoding.ids for chunk in chunks for encoding in self.encodings(chunk)]

    def encode_continuations(
        self, context: str, continuations: Sequence[str]
    ) -> tuple[list[list[int]], int]:
        """Return the ids of `context` joined with each continuation, and where those start.

        If any continuation changes the context's last tokens, all start at the first of them, so
        that their scores are conditioned on the same ids.
        """
        context_ids, *sequences = self.ids([context, *(context + text for text in continuations)])
        return sequences, count_common_prefix(context_ids, *sequences)

    def encode_spaced_words(self, words: Sequence[str]) -> list[list[int]]:
        """Return the ids that each of `words` has inside a sentence, after a space."""
        if self._prepends_space:
            return self.ids(words)
        return self.ids([f" {word}" for word in words])

    @cached_property
    def _prepends_space(self) -> bool:
        """Whether the tokenizer prepends a space even to a text that starts with one."""
        whole, head, tail = self.ids(["a a", "a", " a"])
        return head + tail != whole

    def around(self, *texts: Sequence[int]) -> tuple[Example, int]:
        """One text or a pair, with nothing marked, and the column where the last text starts."""
        tokens: list[int] = []
        segments: list[int] = []
        remaining, start = iter(texts), 0
        for marker, segment in self._templates[len(texts)]:
            if marker is None:
                start = len(tokens)
            tokens.extend(next(remaining) if marker is None else [marker])
            segments += [segment] * (len(tokens) - len(segments))
        return Example.of(tokens, segments), start


def _read_templates(tokenizer: Tokenizer) -> dict[int, list[tuple[int | None, int]]]:
    """Return the post-processor's template for 1 text and for 2."""
    size = tokenizer.get_vocab_size()
    probe = tokenizer.decode(list(range(0, size, size // 16 + 1))) + " a"
    return {1: _template(tokenizer.encode(probe)), 2: _template(tokenizer.encode(probe, probe))}


def _template(encoding: Encoding) -> list[tuple[int | None, int]]:
    """Each marker's id, or None for a text, with its segment."""
    columns = zip(encoding.sequence_ids, encoding.ids, encoding.type_ids, strict=True)
    template: list[tuple[int | None, int]] = []
    for text, group in groupby(columns, key=lambda column: column[0]):
        run = [(token, segment) for _, token, segment in group]
        template += run if text is None else [(None, run[0][1])]
    return template

"""Pieces of text -> tokens, with the places where words, sentences and documents start."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt
from tokenizers import Encoding, Tokenizer, models, pre_tokenizers

from pretrax.data import boundaries
from pretrax.data.pieces import Piece
from pretrax.errors import PretraxError

_SPACE_TOKENS = (" ", "\u2581", "\u0120")  # plain, SentencePiece's and byte-level


class Block(NamedTuple):
    """Pieces end to end, as yet without EOS. Its first may go on from the block before."""

    tokens: UInt[np.ndarray, " tokens"]
    word_starts: Bool[np.ndarray, " tokens"]
    sentences: Int[np.ndarray, " sentences"]
    """Where each starts, apart from a document's first."""
    documents: Int[np.ndarray, " documents"]
    text_bytes: int


class Encoder:
    def __init__(self, tokenizer_json: str) -> None:
        self._tokenizer = tokenizer = Tokenizer.from_str(tokenizer_json)
        tokenizer.encode_special_tokens = True
        tokenizer.post_processor = None  # it would add tokens, and trim spaces off the offsets
        whole, head, tail = self._encodings(["a a", "a", " a"])
        # Llama's tokenizer puts a space before any text, and does not split text into words.
        self._adds_space = head.ids + tail.ids != whole.ids
        self._knows_words = len(set(whole.word_ids)) > 1
        spaces = map(tokenizer.token_to_id, _SPACE_TOKENS)
        self._spaces = [i for i in spaces if i is not None and not tokenizer.decode([i]).strip()]
        if _drops_unknown_text(tokenizer):
            tokenizer.model.unk_token = "<unknown>"  # in no vocabulary, so it fails instead

    def encode(self, pieces: Sequence[Piece]) -> Block:
        texts = [p.text.removeprefix(" ") if self._adds_space else p.text for p in pieces]
        ids: list[int] = []
        words: list[int | None] = []
        cuts, sentences, documents = [], [], []
        for piece, text, encoding in zip(pieces, texts, self._encodings(texts), strict=True):
            if piece.first:
                documents.append(len(ids))
            if len(encoding):
                cuts.append(len(ids))
                sentences += [len(ids) + t for t in _sentence_tokens(piece, text, encoding)]
                words += self._word_numbers(text, encoding)
                ids += encoding.ids

        tokens = np.fromiter(ids, np.uint32, len(ids))
        starts = np.array(sentences, np.int64)
        # A lone space belongs to the word after it.
        starts -= (starts > 0) & np.isin(tokens[starts - 1], self._spaces) & ~np.isin(starts, cuts)
        word_starts = np.diff(np.fromiter(words, np.int32, len(words)), prepend=0) != 0
        word_starts[cuts] = word_starts[starts] = True
        text_bytes = sum(len(piece.text.encode()) for piece in pieces)
        return Block(tokens, word_starts, starts, np.array(documents, np.int64), text_bytes)

    def _encodings(self, texts: list[str]) -> list[Encoding]:
        try:
            return self._tokenizer.encode_batch(texts)
        except Exception as error:  # tokenizers raises nothing narrower
            raise PretraxError(
                f"The tokenizer has no token for some of the text ({error}). "
                "Use one with an unknown token or all 256 bytes, such as data.tokenizer=bpe."
            ) from error

    def _word_numbers(self, text: str, encoding: Encoding) -> Sequence[int | None]:
        """For each token, a number that changes where a word starts."""
        if self._knows_words and not boundaries.has_unspaced_script(text):
            return encoding.word_ids
        spans = np.fromiter(chain.from_iterable(encoding.offsets), np.int32).reshape(-1, 2)
        starts = np.isin(spans[:, 0], boundaries.word_starts(text))
        # A character's later bytes stay with its first, and a word with the lone space before it.
        starts[1:] &= (spans[1:, 0] >= spans[:-1, 1]) & ~np.isin(encoding.ids[:-1], self._spaces)
        return np.cumsum(starts).tolist()


def _drops_unknown_text(tokenizer: Tokenizer) -> bool:
    model = tokenizer.model
    if not isinstance(model, models.BPE) or model.unk_token or model.byte_fallback:
        return False
    missing = [b for b in pre_tokenizers.ByteLevel.alphabet() if model.token_to_id(b) is None]
    return len(missing) > 32  # published ones lack a few control bytes and those invalid in UTF-8


def _sentence_tokens(piece: Piece, text: str, encoding: Encoding) -> list[int]:
    # A cut is no boundary: the text before it decides whether the piece starts a sentence.
    whole = piece.before + piece.text
    lead = len(whole) - len(text)
    starts = boundaries.sentence_starts(whole)[1:]
    tokens = [encoding.char_to_token(start - lead) for start in starts if start >= lead]
    return [token for token in tokens if token is not None]

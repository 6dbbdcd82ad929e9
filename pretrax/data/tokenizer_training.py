"""Trains byte BPE, WordPiece, Unigram and word tokenizers on a sample of the training text."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from pretrax.data.entries import cache_entry
from pretrax.data.holdout import Split
from pretrax.data.settings import CONTROL_TOKENS, DataSettings
from pretrax.data.tokenizer import load_tokenizer
from pretrax.terminal import console

_UNKNOWN = CONTROL_TOKENS[1]


def trained_tokenizer(settings: DataSettings, mixture: Sequence[tuple[Split, float]]) -> Tokenizer:
    """Trained once for each text and choice of settings, then read from the cache."""

    def build(folder: Path) -> None:
        size = _sample_size(settings.vocab_size)
        sample = [text for split, weight in mixture for text in _sample(split, weight * size)]
        console.print(f"Training a {settings.tokenizer} tokenizer")
        tokenizer = train_tokenizer(settings, sample)
        (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")

    options = settings.model_dump(include={"tokenizer", "vocab_size", "lowercase"})
    options |= {"min_count": settings.min_count} if settings.tokenizer == "words" else {}
    key = [options, [(split.key(), weight) for split, weight in mixture]]
    return load_tokenizer(cache_entry("tokenizers", key, build))


def train_tokenizer(settings: DataSettings, sample: Sequence[str]) -> Tokenizer:
    train = {"bpe": _bpe, "wordpiece": _wordpiece, "unigram": _unigram, "words": _words}
    return train[settings.tokenizer](settings, sample)


def _sample_size(vocab_size: int) -> int:
    """In characters: enough to meet the rarest token many times, and bounded for memory."""
    return min(max(2_000 * vocab_size, 8_000_000), 100_000_000)


def _sample(split: Split, characters: float) -> Iterator[str]:
    """About that many characters, spread evenly over the training part."""
    rate, owed = characters / split.survey.characters, 0.0
    for part, (text, *_) in split.pieces("Sampling"):
        if part == "train":
            owed += rate * len(text)
            if owed > 0:
                owed -= len(text)
                yield text


def _on_bytes(model: models.Model, lowercase: bool) -> Tokenizer:
    """With every byte in its vocabulary, a tokenizer loses nothing of any script."""
    tokenizer = Tokenizer(model)
    if lowercase:
        tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _bpe(settings: DataSettings, sample: Sequence[str]) -> Tokenizer:
    tokenizer = _on_bytes(models.BPE(unk_token=_UNKNOWN), settings.lowercase)
    trainer = trainers.BpeTrainer(
        vocab_size=settings.vocab_size,
        special_tokens=list(CONTROL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sample, trainer)
    return tokenizer


def _unigram(settings: DataSettings, sample: Sequence[str]) -> Tokenizer:
    tokenizer = _on_bytes(models.Unigram(), settings.lowercase)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.UnigramTrainer(
        vocab_size=settings.vocab_size, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(sample, trainer)
    scores = dict(json.loads(tokenizer.to_str())["model"]["vocab"])
    # Level what varies between runs: the last digits of sums, and the scores of unused bytes,
    # which rise from the lowest in hash order, by 1e-4 each.
    floor = min(scores.values()) + 1e-4 * len(alphabet)
    scores = {piece: round(max(score, floor), 3) for piece, score in scores.items()}
    # The trainer can overshoot the size. Bytes rank first, so that they stay.
    ranked = sorted(scores, key=lambda piece: (len(piece) > 1, -scores[piece], piece))
    pieces = [(piece, scores.get(piece, 0.0)) for piece in (*CONTROL_TOKENS, *ranked)]
    tokenizer.model = models.Unigram(pieces[: settings.vocab_size], CONTROL_TOKENS.index(_UNKNOWN))
    tokenizer.add_special_tokens(list(CONTROL_TOKENS))
    return tokenizer


def _on_words(model: models.Model, lowercase: bool) -> Tokenizer:
    """As BERT parts them: at spaces, round punctuation, and round each Chinese character."""
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.BertNormalizer(strip_accents=False, lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _words(settings: DataSettings, sample: Sequence[str]) -> Tokenizer:
    tokenizer = _on_words(models.WordLevel(unk_token=_UNKNOWN), settings.lowercase)
    trainer = trainers.WordLevelTrainer(
        vocab_size=settings.vocab_size,
        min_frequency=settings.min_count,
        special_tokens=list(CONTROL_TOKENS),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sample, trainer)
    return tokenizer


def _wordpiece(settings: DataSettings, sample: Sequence[str]) -> Tokenizer:
    def untrained(vocabulary: dict[str, int]) -> Tokenizer:
        return _on_words(models.WordPiece(vocabulary, unk_token=_UNKNOWN), settings.lowercase)

    splitter = untrained({})
    letters = _letters_by_frequency(splitter, sample, settings.vocab_size - len(CONTROL_TOKENS))
    # The trainer numbers "##" letters in hash order, and breaks ties between merges by number.
    # Handing it all of them up front, as if they were special, makes it repeatable.
    trainer = trainers.WordPieceTrainer(
        vocab_size=settings.vocab_size,
        special_tokens=[*CONTROL_TOKENS, *letters],
        show_progress=False,
    )
    splitter.train_from_iterator(sample, trainer)
    vocabulary = splitter.get_vocab(with_added_tokens=False)
    tokenizer = untrained({t: i for t, i in vocabulary.items() if i < settings.vocab_size})
    tokenizer.add_special_tokens(list(CONTROL_TOKENS))
    return tokenizer


def _letters_by_frequency(splitter: Tokenizer, sample: Sequence[str], room: int) -> list[str]:
    """Every letter of the sample's words, as it starts a word or (after ##) goes on with one."""
    counts: Counter[str] = Counter()
    chunks = Counter(chunk for text in sample for chunk in text.split(" "))
    for chunk, count in chunks.items():
        text = splitter.normalizer.normalize_str(chunk)
        for word, _ in splitter.pre_tokenizer.pre_tokenize_str(text):
            counts[word[0]] += count
            for letter in word[1:]:
                counts[letter] += 0  # the trainer adds this form too
                counts[f"##{letter}"] += count
    if len(counts) > room:
        console.print(
            f"data.vocab_size has room for {room:,} of the text's {len(counts):,} letters. "
            "Words with the rarest become unknown: raise it, or use data.tokenizer=bpe."
        )
    return sorted(counts, key=lambda letter: (-counts[letter], letter))

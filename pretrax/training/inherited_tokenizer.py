"""The tokenizer of a run that resumes, or that starts from another run's weights."""

import json
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from pretrax.data.chat import has_chat_template
from pretrax.data.framing import Frame, Framing, framed
from pretrax.data.generation_config import adapt_generation_config
from pretrax.data.settings import TRAINED_KINDS
from pretrax.data.tasks.items import Item
from pretrax.data.tokenizer import (
    add_special_tokens,
    for_corpus,
    load_tokenizer,
    vocabulary_of,
    with_controls,
)
from pretrax.data.tokenizer_directory import TOKENIZER_FILE, read_tokenizer_file
from pretrax.data.tokenizer_metadata import get_metadata
from pretrax.errors import PretraxError
from pretrax.objectives import Objective
from pretrax.objectives.encoder_decoder import EncoderDecoder
from pretrax.training.run_folder import RunFolder
from pretrax.training.stored import StoredRun
from pretrax.user_code.importer import is_same_class


def load_inherited_tokenizer(owner: RunFolder, name: str) -> Tokenizer:
    """Return the tokenizer that `owner` stores, unless `data.tokenizer=name` is another one.

    The hub name or the missing path that `owner` was trained with is not loaded again.
    """
    stored = owner.tokenizer()
    stored_name = owner.read()[0]["data"]["tokenizer"]
    is_stored_name = name in (stored_name, str(Path(stored_name).expanduser().resolve()))
    if name in TRAINED_KINDS or (is_stored_name and not Path(name).expanduser().exists()):
        return stored
    path = Path(name).expanduser()
    file = path / TOKENIZER_FILE if path.is_dir() else path
    if file.is_file() and not get_metadata(stored).to_json():
        named = read_tokenizer_file(file)  # `owner` read no file beside it
    else:
        named = load_tokenizer(name)
    if _extends_tokenizer(stored, named):
        return stored
    raise PretraxError(
        f"data.tokenizer={name} is not the tokenizer that {owner.path} was trained with. "
        f"Set it to {owner.tokenizer_file}."
    )


def _extends_tokenizer(stored: Tokenizer, named: Tokenizer) -> bool:
    """Return whether `stored` is `named`, apart from appended special tokens and metadata."""
    named_tokens = named.get_vocab().items()
    stored_tokens = stored.get_vocab().items()
    appended_ids = {index for _, index in stored_tokens - named_tokens}
    vocabulary = vocabulary_of(stored)
    if not (named_tokens <= stored_tokens and appended_ids <= set(vocabulary.special)):
        return False
    if get_metadata(named).to_json() and not get_metadata(stored).to_json():
        return True  # format 1 did not apply tokenizer_config.json to the pipeline
    # `for_corpus` extends the pre-tokenizer for a mask token that was an ordinary one.
    named = for_corpus(with_controls(named, mask=vocabulary.mask is not None))
    stored_json = json.loads(stored.to_str())
    named_json = json.loads(named.to_str())
    same_merges = stored_json["model"].get("merges") == named_json["model"].get("merges")
    steps = ("normalizer", "pre_tokenizer")
    return same_merges and all(stored_json[step] == named_json[step] for step in steps)


def frame_for_pretraining(
    tokenizer: Tokenizer, objective: Objective, source: StoredRun | None
) -> Tokenizer:
    """Return a copy of `tokenizer` with the markers and the generation config of `objective`.

    Weights that continue with their own objective keep their markers, such as RoBERTa's for a pair.
    """
    if source is not None and _reads_same_markers(source.objective, objective):
        tokenizer = for_corpus(tokenizer)
    else:
        tokenizer = framed(tokenizer, objective.vocabulary, objective.framing)
    beam_search = isinstance(objective, EncoderDecoder)
    adapt_generation_config(tokenizer, objective.vocabulary.eos, beam_search)
    return tokenizer


def _reads_same_markers(source: Objective, objective: Objective) -> bool:
    return (
        is_same_class(type(source), type(objective))
        and source.task == objective.task
        and source.framing == objective.framing
    )


def frame_for_finetuning(
    source: StoredRun, special_tokens: Sequence[str], items: Sequence[Item]
) -> tuple[Framing, Tokenizer]:
    """Return the framing and the tokenizer for fine-tuning `source` on the training `items`.

    A bidirectional model keeps the markers that it was pretrained with, if it had any. So does a
    model that reads `items` through its chat template, which writes the markers itself.
    """
    tokenizer = for_corpus(add_special_tokens(source.tokenizer, special_tokens))
    vocabulary = vocabulary_of(tokenizer)
    if source.objective.causal:
        if not (has_chat_template(tokenizer) and all(item.messages for item in items)):
            tokenizer = framed(tokenizer, vocabulary, "causal")
        adapt_generation_config(tokenizer, vocabulary.eos)
        return "causal", tokenizer
    frame = Frame(tokenizer)
    if not frame.markers():
        return "first", framed(tokenizer, vocabulary, "first")
    return ("first" if frame.opening else "last"), tokenizer

"""The methods before the Transformer. Each brings its own backbone."""

from pretrax.objectives.base import Objective
from pretrax.objectives.baselines.counts import Counted
from pretrax.objectives.baselines.elmo import Elmo
from pretrax.objectives.baselines.glove import Glove
from pretrax.objectives.baselines.word2vec import ContinuousBag, SkipGram

BASELINES: dict[str, type[Objective]] = {
    "counts": Counted,
    "skipgram": SkipGram,
    "cbow": ContinuousBag,
    "glove": Glove,
    "elmo": Elmo,
}

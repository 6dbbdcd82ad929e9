"""One Transformer. BERT, GPT-2 and XLNet are settings of it."""

from pretrax.models.backbone import Backbone, Encoded, Encoder, Memory
from pretrax.models.block import Source
from pretrax.models.cache import Cache
from pretrax.models.context import Context
from pretrax.models.heads import TokenHead
from pretrax.models.layers import Dense, Norm, Weight
from pretrax.models.settings import ModelSettings
from pretrax.models.visibility import Places, Visibility

__all__ = [
    "Backbone",
    "Cache",
    "Context",
    "Dense",
    "Encoded",
    "Encoder",
    "Memory",
    "ModelSettings",
    "Norm",
    "Places",
    "Source",
    "TokenHead",
    "Visibility",
    "Weight",
]

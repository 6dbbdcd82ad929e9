"""Sources -> tokenizer -> token store -> rows."""

from pretrax.data.spool import texts

__all__ = ["texts"]

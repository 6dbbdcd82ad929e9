"""Sweep files, and what they are built from."""

from pretrax.configs.sweeps.axes import axis, product, study, zipped

__all__ = ["axis", "product", "study", "zipped"]

"""The five objectives on one backbone, at equal FLOPs."""

from ml_collections import ConfigDict

from pretrax.configs.sweeps import axis, study


def get_config(size: str = "tiny") -> ConfigDict:
    arms = axis("objective.name", ["clm", "mlm", "plm", "rtd", "memory_lm"])
    return study(f"modern:{size}", arms, {"data.held_out": 0.05})

"""The study in the docs: seven objectives on one backbone at equal FLOPs, and two baselines."""

from ml_collections import ConfigDict

from pretrax.configs.sweeps import axis, study


def get_config(size: str = "tiny") -> ConfigDict:
    arms = axis("objective.name", ["clm", "mlm", "plm", "rtd", "memory_lm", "diffusion"])
    arms += [
        {"name": "mlm+clm", "objective.name": "mixture", "objective.parts": {"mlm": 3, "clm": 1}},
        {"name": "ppmi", "base": "counts:ppmi"},
        {"base": "skipgram"},
    ]
    config = study(f"modern:{size}", arms, {"data.held_out": 0.05})
    config.sweep.points = 1
    return config

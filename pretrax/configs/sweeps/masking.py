"""Masked LM, with one choice changed at a time: the rate, whole words, or a sentence task."""

from ml_collections import ConfigDict

from pretrax.configs.sweeps import axis, study


def get_config(size: str = "tiny") -> ConfigDict:
    arms = (
        axis("objective.rate", [0.15, 0.3, 0.5])
        + axis("objective.masking", ["whole_word"])
        + axis("objective.sentence_task", ["nsp", "sop"])
    )
    shared = {"objective.name": "mlm", "model.segment_types": 2, "data.held_out": 0.05}
    return study(f"modern:{size}", arms, shared)

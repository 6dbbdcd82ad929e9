"""Sizes by budgets: which size is best for so many FLOPs?"""

from ml_collections import ConfigDict

from pretrax.configs.sweeps import axis, product, study, zipped


def get_config() -> ConfigDict:
    sizes = zipped(
        axis("model.layers", [2, 4, 6]),
        axis("model.width", [64, 128, 192]),
        axis("model.heads", [2, 4, 6]),
    )
    budgets = axis("train.flops", [3e12, 1e13, 3e13])
    config = study("modern", product(budgets, sizes), {"data.held_out": 0.05})
    config.sweep.choose_by = "likelihood"
    return config

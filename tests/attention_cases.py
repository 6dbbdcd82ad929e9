"""One attention call for each kind of built-in mask."""

from pretrax.models.kernel_check import AttentionCase


def create_cases(length):
    unmasked = AttentionCase(length, length, by_column=True)
    causal = unmasked._replace(causal=True)
    memory = AttentionCase(length, 2 * length, causal=True, has_documents=True)
    return {
        "unmasked": unmasked,
        "causal": causal,
        "causal window": causal._replace(window=5),
        "grouped queries": causal._replace(group_size=3),
        "window": unmasked._replace(window=5),
        "padding": unmasked._replace(has_documents=True, head_dim=128),
        "documents": causal._replace(has_documents=True, window=9),
        "ranks": AttentionCase(length + 13, length, head_dim=20, has_ranks=True),
        "memory": memory,
        "relative scores": memory._replace(has_bias=True),
        "dropout": unmasked._replace(dropout_rate=0.1),
        "all rules": memory._replace(
            group_size=2, window=length, has_ranks=True, has_bias=True, dropout_rate=0.2
        ),
    }

"""The peak memory of a graph: a model of what XLA fuses, and a liveness analysis of the rest."""

from collections.abc import Callable

import numpy as np

from pretrax.training.dataflow import Graph, Operation, Value

type ByteCounter = Callable[[Value], float]

EXPENSIVE_PRIMITIVES = ("div", "erf", "erfc", "exp", "log", "logistic", "rsqrt", "tanh")
"""XLA's CPU backend does not duplicate these into several fusions."""


def estimate_peak_bytes(graph: Graph, count_bytes: ByteCounter) -> float:
    """Return the most that the results of the operations occupy at once, run in their order."""
    live_bytes = np.zeros(len(graph.operations))
    for value, (start, stop) in _find_lifetimes(graph, count_bytes).items():
        live_bytes[start:stop] += count_bytes(value)
    for index, operation in enumerate(graph.operations):
        if operation.body is not None:
            live_bytes[index] += estimate_peak_bytes(operation.body, count_bytes)
    return float(live_bytes.max(initial=0))


def _find_lifetimes(graph: Graph, count_bytes: ByteCounter) -> dict[Value, tuple[int, int]]:
    """Return the range of operation indices in which each value that is not fused is in memory."""
    starts: dict[Value, int] = {}
    stops = dict.fromkeys(graph.outputs, len(graph.operations))
    results = set(graph.outputs)
    fused_sources: dict[Value, set[Value]] = {}
    for index, operation in enumerate(graph.operations):
        sources = set().union(*(fused_sources.get(value, {value}) for value in operation.inputs))
        source_bytes = sum(map(count_bytes, sources))
        stored = []
        for value in operation.outputs:
            user_count = len(value.users)
            stored_traffic = source_bytes + (1 + user_count) * count_bytes(value)
            fused_traffic = user_count * source_bytes
            can_fuse = value not in results and _can_fuse(value, operation, graph.platform)
            if not can_fuse or stored_traffic < fused_traffic:
                starts[value] = index
                stored.append(value)
            else:
                fused_sources[value] = sources
        if stored or operation.is_opaque:
            stops.update(dict.fromkeys(sources.union(stored) - results, index + 1))
    return {value: (start, stops[value]) for value, start in starts.items()}


def _can_fuse(value: Value, producer: Operation, platform: str) -> bool:
    """Return whether each user of `value` may compute it again from its sources."""
    if not producer.is_fusible or any(user.is_opaque for user in value.users):
        return False
    if len(value.users) <= 1:
        return True
    if producer.name == "ge":  # a dropout mask, whose hash is too long to duplicate
        return False
    return platform != "cpu" or producer.name not in EXPENSIVE_PRIMITIVES

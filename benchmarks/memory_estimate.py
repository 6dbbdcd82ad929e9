"""Compare the memory that `pretrax plan` estimates with the figure of XLA's compiler for an H100.

It needs the extra `compile`, and no GPU. Each case compiles one step, in a minute or two.

    python benchmarks/memory_estimate.py [PATTERN ...]
"""

import argparse
import fnmatch
import sys
from dataclasses import replace
from typing import Any, NamedTuple

import pretrax
from pretrax.api import checked
from pretrax.models.devices import Device
from pretrax.training.compiled_plan import compile_plan
from pretrax.training.planning import plan_without_text

PRESETS = (
    *("gpt1:base", "gpt2:124m", "gpt3:125m", "modern:base", "speedrun:base"),
    *("bert:base", "roberta:base", "albert:base", "modernbert:base", "electra:base"),
    *("xlnet:base", "transformer_xl:base", "transformer:base", "t5:base", "switch:base"),
)
TOKEN_COUNT = 32_768
TOLERANCE = 0.2


class Case(NamedTuple):
    preset: str
    overrides: dict[str, Any]
    device_count: int = 1


def list_cases() -> dict[str, Case]:
    cases = {}
    for fsdp in (8, 32):
        overrides = {"optimizer.name": "muon", "mesh.fsdp": fsdp}
        cases[f"llama:7b, Muon, fsdp {fsdp}"] = Case("llama:7b", overrides, fsdp)
    for preset in PRESETS:
        batch_size = TOKEN_COUNT // checked(preset).data.length
        cases[f"{preset}, own batch"] = Case(preset, {})
        cases[f"{preset}, {TOKEN_COUNT} tokens"] = Case(preset, {"train.batch_size": batch_size})
    return cases


def compare_case(name: str, case: Case) -> float:
    """Print the table row of `case`, and return the estimate over the compiler's figure."""
    config = checked(pretrax.get_config(case.preset, case.overrides))
    device = Device.named("h100")
    plan = plan_without_text(config, device, case.device_count)
    estimated_bytes = plan.footprint.total(plan.microbatches)

    # Compile exactly what was estimated, without a search.
    config = replace(config, train=config.train.replace(microbatches=plan.microbatches))
    config = config.with_model(rematerialize=plan.rematerialization)
    compiled = compile_plan(plan_without_text(config, device, case.device_count), validates=False)

    ratio = estimated_bytes / compiled.bytes_per_device
    print(
        f"| {name} | {plan.microbatches} | {estimated_bytes / 2**30:.1f} "
        f"| {compiled.bytes_per_device / 2**30:.1f} | {ratio:.2f} |",
        flush=True,
    )
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="globs for the cases' names")
    patterns = parser.parse_args().patterns
    cases = list_cases()
    names = [name for pattern in patterns for name in fnmatch.filter(cases, pattern)]
    if not names:
        parser.error(f"No case matches {patterns}. Choose from: {'; '.join(cases)}.")
    print("| Case | Microbatches | Estimate, GiB | Compiler, GiB | Ratio |\n|---|--:|--:|--:|--:|")
    ratios = [compare_case(name, cases[name]) for name in names]
    if any(abs(ratio - 1) > TOLERANCE for ratio in ratios):
        sys.exit(f"An estimate differs from the compiler's figure by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()

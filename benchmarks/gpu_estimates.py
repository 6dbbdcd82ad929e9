"""Compiles each GPU case for an H100 that need not be present, and prints its roofline estimate.

    python benchmarks/gpu_estimates.py [--dump-directory DIRECTORY] [gpt2 bert ...]

It exits with an error if a case misses its target. Needs the `compile` extra.
"""

import argparse
from pathlib import Path

from gpu_cases import CASES

import pretrax


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--dump-directory", type=Path, help="receives each case's optimized HLO")
    arguments = parser.parse_args()
    print("| Case | Estimated tokens/s | Target | Estimated MFU | Memory, GiB |")
    print("|---|--:|--:|--:|--:|")
    missed = []
    for name in arguments.cases:
        case = CASES[name]
        config = pretrax.get_config(case.preset, case.get_overrides())
        hlo_path = arguments.dump_directory and arguments.dump_directory / f"{name}.txt"
        plan = pretrax.plan(config, device="h100", compile=True, dump_hlo=hlo_path)
        compiled = plan["compiled"]
        tokens_per_second = plan["tokens_per_step"] / compiled["estimated_step_seconds"]
        print(
            f"| {name} | {tokens_per_second:,.0f} | {case.target_tokens_per_second:,} "
            f"| {compiled['estimated_mfu']:.0%} | {compiled['bytes_per_device'] / 2**30:.1f} |",
            flush=True,
        )
        if tokens_per_second < case.target_tokens_per_second:
            missed.append(name)
    if missed:
        raise SystemExit(f"These cases miss their targets: {', '.join(missed)}.")


if __name__ == "__main__":
    main()

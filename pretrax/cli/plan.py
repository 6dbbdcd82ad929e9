import argparse
import json
from typing import Any

from rich.console import Console
from rich.table import Table

import pretrax


def run(args: argparse.Namespace) -> None:
    plan = pretrax.plan(
        pretrax.get_config(args.config, args.overrides),
        device=args.device,
        devices=args.devices,
        compile=args.compile,
        dump_hlo=args.dump_hlo,
    )
    if args.json:
        print(json.dumps(plan))
        return
    output = Console(markup=False, highlight=False)
    output.print(_weights(plan), "", _totals(plan))
    if compiled := plan.get("compiled"):
        output.print("", _format_compiled(compiled), "", _format_kernels(compiled))


def _weights(plan: dict[str, Any]) -> Table:
    table = Table("Weight", "Shape", "Role", "Rule", "Decay", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for name, weight in plan["weights"].items():
        shape, decayed = "x".join(map(str, weight["shape"])), "yes" if weight["decayed"] else "no"
        short = name.removeprefix("backbone.").removeprefix("encoder.")
        table.add_row(short, shape, weight["role"], weight["rule"], decayed)
    return table


def _totals(plan: dict[str, Any]) -> Table:
    budget = "set in seconds or epochs, and turned into steps when the run starts"
    if plan["steps"] is not None:
        budget = (
            f"{plan['steps']:,} steps, {plan['tokens']:.4g} tokens, {plan['flops']:.4g} model "
            f"FLOPs, {plan['optimizer_flops']:.4g} optimizer FLOPs"
        )
    epochs = "depend on the text, and are reported when the run starts"
    if plan["epochs"] is not None:
        epochs = f"{plan['epochs']:.3g}"
    lines = {
        "Objective": plan["objective"],
        "Parameters": f"{plan['parameters']:,} in the backbone, as papers count them",
        "With heads": f"{plan['parameters_with_heads']:,}",
        "Step": f"{plan['tokens_per_step']:,} tokens, {plan['flops_per_step']:.4g} model FLOPs, "
        f"{plan['optimizer_flops_per_step']:.4g} optimizer FLOPs",
        "Budget": budget,
        "Epochs": epochs,
        "Export": plan["export"],
        "Mesh": " x ".join(f"{size} {axis}" for axis, size in plan["mesh"].items()),
        "Microbatches": str(plan["microbatches"]),
        "Rematerialize": plan["rematerialize"],
        "Attention": ", ".join(plan["attention"]),
        "Memory a device": ", ".join(
            f"{part} {size / 2**30:,.3f} GiB"
            for part, size in plan["bytes_per_device"].items()
            if size
        ),
        "Fits": f"{'Yes' if plan['fits'] else 'No'}: {plan['device']['name']} offers "
        f"{plan['device']['bytes'] / 2**30:.1f} GiB. {plan['advice'] or ''}",
    }
    table = Table(box=None, show_header=False, pad_edge=False)
    for title, line in lines.items():
        table.add_row(title, line)
    return table


def _format_compiled(compiled: dict[str, Any]) -> Table:
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_row("Compiled memory", f"{compiled['bytes_per_device'] / 2**30:,.3f} GiB a device")
    table.add_row(
        "Estimated step",
        f"{1e3 * compiled['estimated_step_seconds']:,.2f} ms, "
        f"{compiled['estimated_tokens_per_second']:,.0f} tokens/s, "
        f"{compiled['estimated_mfu']:.1%} MFU",
    )
    for category, seconds in compiled["estimated_seconds_by_category"].items():
        table.add_row(f"  {category}", f"{1e3 * seconds:,.2f} ms")
    table.add_row(
        "Method", "A roofline with an H100's rates and no interconnect. Nothing was measured."
    )
    return table


def _format_kernels(compiled: dict[str, Any]) -> Table:
    table = Table("Estimated ms", "Launches", "Category", "Kernel", box=None, pad_edge=False)
    table.columns[-1].overflow = "fold"
    for kernel in compiled["costliest_kernels"]:
        table.add_row(
            f"{1e3 * kernel['estimated_seconds']:,.2f}",
            f"{kernel['launches']:g}",
            kernel["category"],
            kernel["description"],
        )
    return table

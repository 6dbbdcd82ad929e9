import argparse
import datetime
import json
from pathlib import Path
from typing import Any

import pretrax
from pretrax.cli.compare import show
from pretrax.cli.output import print_table
from pretrax.errors import PretraxError
from pretrax.studies.tables import amount
from pretrax.terminal import console, printable

COST_TITLES = {
    "steps": "Steps",
    "tokens": "Tokens",
    "flops": "FLOPs",
    "optimizer_flops": "Optimizer FLOPs",
    "epochs": "Epochs",
}


def run(args: argparse.Namespace) -> None:
    if args.dry_run:
        plan = pretrax.plan_sweep(args.config, args.overrides)
        print(json.dumps(plan)) if args.json else _print_plan(plan)
        return
    if args.workdir is None:
        raise PretraxError("Name the sweep's folder with --workdir, or add --dry-run.")
    slurm = None if args.slurm is None else dict(map(_sbatch_option, args.slurm))
    comparison = pretrax.sweep(
        args.config, args.workdir, args.overrides, workers=args.workers, slurm=slurm
    )
    show(comparison, "json" if args.json else "table")
    console.print(f"The report is {Path(args.workdir) / 'report.html'}")
    if any(run["status"] == "failed" for arm in comparison["arms"] for run in arm["runs"]):
        raise PretraxError("Some runs failed, as told above. The same command tries them again.")


def _sbatch_option(text: str) -> tuple[str, str | bool]:
    name, equals, value = text.partition("=")
    return name, value if equals else True


def _print_plan(plan: dict[str, Any]) -> None:
    def duration(seconds: float) -> str:
        return str(datetime.timedelta(seconds=round(seconds)))

    rows = (
        [
            printable(arm["name"]),
            str(arm["runs"]),
            " ".join(f"{rate:g}" for rate in arm["rates"]),
            *(amount(arm[key]) for key in COST_TITLES),
            duration(arm["seconds"]) if arm["seconds"] else "",
        ]
        for arm in plan["arms"]
    )
    print_table(["Arm", "Runs", "Rates", *COST_TITLES.values(), "Time a run"], *rows)
    flops = f" and {amount(plan['flops'])} FLOPs" if plan["flops"] else ""
    print(
        f"\n{plan['runs']} runs{flops}: roughly {duration(plan['seconds'])} of training on one "
        f"{plan['platform'].upper()} like this machine's, before compiling and scoring."
        + " Arms without a time depend on the text, and are left out."
        * (not all(arm["seconds"] for arm in plan["arms"]))
    )
    if any(arm["epochs"] is None for arm in plan["arms"]):
        print("Epochs depend on the text. The sweep prints them before its first run.")
    for note in plan["notes"]:
        print(printable(note))

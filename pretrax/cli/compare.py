import argparse
import json
import os
from typing import Any

import pretrax
from pretrax.cli.output import print_table
from pretrax.files import local_path
from pretrax.studies import tables
from pretrax.studies.redaction import redact_paths
from pretrax.terminal import console

FORMATS = {"csv": tables.as_csv, "markdown": tables.as_markdown, "latex": tables.as_latex}


def run(args: argparse.Namespace) -> None:
    out, overwrite, first = args.out, args.overwrite, local_path(args.runs[0])
    as_swept = len(args.runs) == 1 and not (out or args.task or args.text)
    if as_swept and (first / "sweep.json").exists() and os.access(first, os.W_OK):
        out, overwrite = [first / "report.html"], True
    comparison = pretrax.compare(args.runs, args.task, text=args.text, out=out, overwrite=overwrite)
    show(comparison, "json" if args.json else args.format)
    console.print(
        f"Wrote {', '.join(map(str, out))}." if out else "--out report.html writes the report."
    )


def show(comparison: dict[str, Any], form: str) -> None:
    if form == "json":
        print(json.dumps(comparison))
    elif form in FORMATS:
        print(FORMATS[form](redact_paths(comparison)), end="")
    else:
        print_table(*tables.overview(comparison))
        print("", *tables.sentences(comparison), sep="\n")

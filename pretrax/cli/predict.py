import argparse
import contextlib
import json
import sys

import pretrax
from pretrax.cli.arguments import get_reading_options
from pretrax.evaluation.predicting import format_row
from pretrax.files import new_file


def run(args: argparse.Namespace) -> None:
    options = get_reading_options(args) | {"tokens": args.tokens}
    printed = contextlib.nullcontext(sys.stdout.buffer)
    with new_file(args.out, ".jsonl", args.overwrite) if args.out else printed as file:
        rows = pretrax.predict(args.run, args.file, **options)
        for line in [rows] if args.json and not args.out else rows:
            file.write(format_row(line).encode())
    if args.out:
        summary = f"Wrote {len(rows):,} rows to {args.out}."
        print(json.dumps({"rows": len(rows)}) if args.json else summary)

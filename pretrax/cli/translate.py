import argparse
import contextlib
import json
import sys

import pretrax
from pretrax.cli.arguments import loaded
from pretrax.cli.output import describe_overlap
from pretrax.errors import PretraxError
from pretrax.files import new_file
from pretrax.terminal import console, printable


def run(args: argparse.Namespace) -> None:
    if bool(args.file) == bool(args.text) or (args.text and args.reference):
        raise PretraxError("Name a file to translate, or else give --text.")
    options = {
        name: getattr(args, name) for name in ("beams", "length_penalty", "tokens", "prefix")
    }
    with new_file(args.out, None, args.overwrite) if args.out else contextlib.nullcontext() as file:
        if args.text:
            result = {"texts": loaded(args).translate(args.text, **options), "scores": []}
        else:
            reading = {
                "reference": args.reference,
                "columns": args.columns,
                "encoding": args.encoding,
                "header": args.header,
            }
            result = pretrax.translate(loaded(args), args.file, **reading, **options)
        # A line each, so that they stay aligned with their sources.
        lines = "".join(" ".join(text.splitlines()) + "\n" for text in result["texts"])
        if file:
            file.write(lines.encode())
    if args.json:
        print(json.dumps(result))
    elif args.out:
        print(f"Wrote {len(result['texts']):,} lines to {args.out}.")
    else:
        sys.stdout.write(printable(lines))
    for score in result["scores"]:
        console.print(f"{score['metric']} {score['value']:.2f}  {score['details']['signature']}")
    if result["scores"]:
        for note in describe_overlap(result["scores"][0]["details"]):
            console.print(note)

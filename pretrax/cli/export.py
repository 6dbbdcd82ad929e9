import argparse
import json

import pretrax


def run(args: argparse.Namespace) -> None:
    options = {
        name: getattr(args, name)
        for name in ("bundle", "vectors", "generator", "best", "part", "overwrite")
    }
    written = pretrax.export(args.run, args.out, **options)
    summary = f"Wrote step {written['step']} to {args.out}, as {written['format']}."
    print(json.dumps(written) if args.json else summary)

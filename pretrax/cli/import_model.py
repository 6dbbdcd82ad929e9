import argparse
import json

import pretrax


def run(args: argparse.Namespace) -> None:
    made = pretrax.import_model(args.source, args.run, revision=args.revision)
    commit = f" at commit {made['revision']}" if made["revision"] else ""
    summary = (
        f"Imported {made['format']}{commit} with {made['parameters']:,} parameters to {args.run}. "
        f"To pretrain it further: pretrax train --config {args.run} --workdir NEW_FOLDER"
    )
    print(json.dumps(made) if args.json else summary)

import argparse
import json

import pretrax
from pretrax.cli.arguments import get_reading_options
from pretrax.cli.output import print_scores


def run(args: argparse.Namespace) -> None:
    options = {"epochs": args.epochs, "part": args.part} | get_reading_options(args)
    result = pretrax.finetune(args.run, args.task, args.workdir, args.overrides, **options)
    if args.json:
        print(json.dumps(result))
        return
    splits = [split for split in ("dev", "test") if split in result]
    print_scores(
        [s | {"task": args.task, "split": split} for split in splits for s in result[split]]
    )
    epoch = result["best_step"] / result["steps_per_epoch"]
    print(f"Epoch {epoch:.3g} was best on dev. The run is in {args.workdir}.")
    for split, name in result.get("predictions", {}).items():
        print(f"The {split} split has no labels. Its predictions are in {args.workdir}/{name}.")

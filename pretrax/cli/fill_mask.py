import argparse
import json

from pretrax.cli.arguments import loaded


def run(args: argparse.Namespace) -> None:
    masks = loaded(args).fill_mask(args.text, args.top_k)
    if args.json:
        print(json.dumps({"masks": masks}))
        return
    lines = (
        "\n".join(f"{g['probability']:.4f}  {g['token']!r}" for g in guesses) for guesses in masks
    )
    print("\n\n".join(lines))

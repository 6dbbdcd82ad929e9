import argparse
import json

from pretrax.cli.arguments import loaded
from pretrax.terminal import printable


def run(args: argparse.Namespace) -> None:
    found = dict(zip(args.words, loaded(args).neighbours(args.words, args.count), strict=True))
    if args.json:
        print(json.dumps(found))
        return
    lists = (
        "\n".join([word, *(f"  {each['cosine']:.3f}  {each['word']}" for each in nearest)])
        for word, nearest in found.items()
    )
    print(printable("\n\n".join(lists)))

import argparse
import json

from pretrax.cli.arguments import loaded, with_line_breaks
from pretrax.terminal import printable


def run(args: argparse.Namespace) -> None:
    options = {
        name: getattr(args, name)
        for name in ("tokens", "temperature", "seed", "top_k", "top_p", "at_once", "chat")
    }
    model, stop = loaded(args), list(map(with_line_breaks, args.stop))
    texts = model.generate(args.prompt or [""], stop=stop, **options)
    print(json.dumps({"texts": texts}) if args.json else printable("\n\n".join(texts)))

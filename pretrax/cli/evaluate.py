import argparse
import json

import pretrax
from pretrax.cli.arguments import get_reading_options, loaded, with_line_breaks
from pretrax.cli.output import print_scores

OPTIONS = (
    "text",
    "split",
    "floor",
    "probe",
    "classifier",
    "tokens",
    "window",
    "stride",
    "shots",
    "template",
    "prefix",
    "beams",
)


def run(args: argparse.Namespace) -> None:
    args.template = args.template and with_line_breaks(args.template)
    options = {name: value for name in OPTIONS if (value := getattr(args, name)) is not None}
    model = loaded(args, batch_tokens=args.batch_tokens)
    scores = pretrax.evaluate(model, args.tasks, **get_reading_options(args), **options)
    if args.json:
        print(json.dumps({"step": model.step, "scores": scores}))
    else:
        print_scores(scores)

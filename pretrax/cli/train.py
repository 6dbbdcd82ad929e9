import argparse
import json
import os
import sys
import traceback

import pretrax
from pretrax.errors import PretraxError
from pretrax.terminal import console
from pretrax.training import diagnosis, hosts


def run(args: argparse.Namespace) -> None:
    config = pretrax.get_config(args.config, args.overrides)
    several = {name: getattr(args, name) for name in ("coordinator", "processes", "process_id")}
    try:
        result = pretrax.train(config, args.workdir, extend=args.extend, **several)
    except BaseException as error:
        if not hosts.are_several():
            raise
        worded = isinstance(error, PretraxError | OSError)
        print(f"error: {error}" if worded else traceback.format_exc(), file=sys.stderr, flush=True)
        os._exit(1)  # on a normal exit, JAX would wait for the others
    if not hosts.is_leader():
        return
    if args.json:
        print(json.dumps(result))
    elif result["valid_loss"] is None:
        print(f"Fitted in {result['train_seconds']:,.0f} s. The run is in {args.workdir}.")
    else:
        epochs = f" ({result['epochs']:.3g} epochs)" if result.get("epochs") else ""
        print(
            f"Validation loss {result['valid_loss']:.4f} after {result['steps']:,} steps{epochs} "
            f"and {result['train_seconds']:,.0f} s of training. The run is in {args.workdir}."
        )
    if overfitting := diagnosis.describe_overfitting(result):
        console.print(overfitting)

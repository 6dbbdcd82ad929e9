import argparse
import json

import numpy as np

from pretrax.cli.arguments import loaded
from pretrax.data.tasks.columns import Columns
from pretrax.data.tasks.files import read_texts
from pretrax.data.tasks.options import TaskOptions
from pretrax.files import local_path, new_file


def run(args: argparse.Namespace) -> None:
    with new_file(args.out, ".npy", args.overwrite) as file:
        columns = Columns(dict(args.column))
        options = TaskOptions(args.format, args.header)
        texts = read_texts(local_path(args.file), columns, args.encoding, options)
        vectors = loaded(args).embed(texts, args.layer, args.pooling)
        np.save(file, vectors)
    summary = f"Wrote {len(vectors):,} vectors of width {vectors.shape[1]} to {args.out}."
    print(json.dumps({"shape": vectors.shape}) if args.json else summary)

import argparse
import json

from pretrax.api import checked, get_config
from pretrax.configs.loading import PRESETS
from pretrax.data.corpus import prepare
from pretrax.training.run_corpus import prepare_run_corpus
from pretrax.training.run_folder import RunFolder


def run(args: argparse.Namespace) -> None:
    if not args.overrides and _is_pretraining_run(args.config):
        corpus = prepare_run_corpus(RunFolder(args.config))
    else:
        corpus = prepare(checked(get_config(args.config, args.overrides)).data)
    print(json.dumps(corpus.summary()) if args.json else corpus.describe())


def _is_pretraining_run(name: str) -> bool:
    if name in PRESETS or not RunFolder(name).config_file.exists():
        return False
    return isinstance(RunFolder(name).read()[1].text.get("data.train"), list)

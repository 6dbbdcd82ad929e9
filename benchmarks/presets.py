"""How many steps each preset needs, at the size `tiny`, to beat the entropy of its unigrams.

    python benchmarks/presets.py --train 'corpus/train-*' --valid corpus/valid.jsonl [bert ...]

The entropy is that of the validation text's own token frequencies under the preset's tokenizer,
which no model that ignores its input can beat. A preset runs unchanged, and is stopped at the
first validation below it. For RTD that is the generator's loss, and the AUC must reach 0.65 too.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from subprocess import DEVNULL

import numpy as np

from pretrax.api import checked, get_config
from pretrax.configs.loading import PRESETS
from pretrax.data.corpus import prepare

LEAST_AUC = 0.65


def unigram_entropy(tokens: np.ndarray) -> float:
    shares = np.unique_counts(tokens).counts / len(tokens)
    return float(-shares @ np.log(shares))


def token_loss(record: dict) -> float:
    return record.get("valid_tokens_loss", record.get("valid_generator_loss", np.inf))


def train_until_below(preset: str, overrides: dict, entropy: float, folder: Path) -> dict:
    """The first validation that passes, or else the last."""
    flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    command = [sys.executable, "-m", "pretrax", "train", "--config", preset, "--workdir", folder]
    with subprocess.Popen([*command, *flags], stdout=DEVNULL, stderr=DEVNULL) as process:
        while True:
            time.sleep(1)
            ended, metrics = process.poll() is not None, folder / "metrics.jsonl"
            lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
            for record in map(json.loads, lines):
                if token_loss(record) < entropy and record.get("valid_auc", 1) >= LEAST_AUC:
                    process.kill()
                    return record
            if ended:
                return json.loads(lines[-1]) | {"step": "never"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("presets", nargs="*", default=PRESETS)
    parser.add_argument("--train")
    parser.add_argument("--valid")
    parser.add_argument("--every", type=int, default=100, help="steps between validations")
    args = parser.parse_args()
    overrides = {
        "data.train": args.train,
        "data.valid": args.valid,
        "train.valid_every": args.every,
    }

    print("| Preset | Unigram entropy | Below it at step | Loss there |\n|---|--:|--:|---|")
    for preset in args.presets:
        entropy = unigram_entropy(prepare(checked(get_config(preset, overrides)).data).valid.tokens)
        with tempfile.TemporaryDirectory() as folder:
            record = train_until_below(preset, overrides, entropy, Path(folder))
        auc = f", AUC {record['valid_auc']:.2f}" if "valid_auc" in record else ""
        cells = f"{entropy:.2f} | {record['step']} | {token_loss(record):.2f}{auc}"
        print(f"| `{preset}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()

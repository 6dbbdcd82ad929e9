"""Every command's arguments."""

import argparse
from collections.abc import Callable

OVERRIDE_HELP = "Any setting can be overridden, as in --config.optimizer.lr=1e-3."
Parser = argparse.ArgumentParser


class ShowVersion(argparse.Action):
    def __call__(self, parser: Parser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # slow to import

        print("pretrax", version("pretrax"))
        parser.exit()


def build_parser() -> Parser:
    parser = Parser(prog="pretrax", description="Pretraining objectives on one Transformer.")
    parser.add_argument("--version", action=ShowVersion, nargs=0, help="show the installed version")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, *groups: Callable[[Parser], None]) -> Parser:
        sub = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        sub.set_defaults(module=name.replace("-", "_"), takes_settings=False)
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        sub.add_argument(
            "--trust-code",
            action="store_true",
            help="execute a run directory's own Python code, though you did not train it here",
        )
        for add in groups:
            add(sub)
        return sub

    train = command("train", "pretrain a model, or resume the run in a folder", _config)
    train.add_argument("--workdir", required=True, help="the run folder")
    train.add_argument("--extend", action="store_true", help="go on with a larger budget")
    several = train.add_argument_group("several hosts", "Slurm and TPU pods need none of these.")
    several.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    several.add_argument("--processes", type=int, help="how many there are; 1 joins no others")
    several.add_argument("--process-id", type=int, help="this one's number, from 0")
    command("prepare", "tokenize a corpus ahead of training", _config)
    plan = command("plan", "count parameters, FLOPs and memory, and see if a run fits", _config)
    plan.add_argument("--device", help="such as h100 or tpu-v5p (default: this machine's)")
    plan.add_argument("--devices", type=int, help="how many there are, for the mesh to use")
    plan.add_argument(
        "--compile",
        action="store_true",
        help="compile the step for --device, without having one, for its memory and estimated time",
    )
    plan.add_argument("--dump-hlo", metavar="FILE", help="write the compiled step's optimized HLO")
    show = command("show", "print a few rows as the objective sees them", _config)
    show.add_argument("--rows", type=int, default=3, help="how many (default: 3)")

    command("sweep", "train and compare many configs at one budget", _settings, _sweep)
    command("compare", "compare the runs of a sweep, or any run folders", _compare)

    command("evaluate", "score a model on text or tasks", _model, _reading, _evaluate)
    command("finetune", "fine-tune a model on a task", _run, _settings, _reading, _finetune)
    command("predict", "label a file with a fine-tuned model", _run, _reading, _predict)
    command("generate", "continue texts with a causal or diffusion model", _model, _generate)
    command("translate", "translate or summarize with an encoder-decoder", _model, _translate)
    fill = command("fill-mask", "guess the token behind each [MASK]", _model)
    fill.add_argument("text", help="a text with [MASK] in it")
    fill.add_argument("--top-k", type=int, default=5, help="guesses for each (default: 5)")
    command("embed", "write a vector for each text of a file", _model, _reading, _embed)
    near = command("neighbours", "list the words that are nearest to a word", _model)
    near.add_argument("words", nargs="+", metavar="WORD")
    near.add_argument("--count", type=int, default=10, help="for each (default: 10)")

    command("export", "write a run's model for use elsewhere", _model, _export)
    load = command("import", "make a run folder from a Transformers model")
    load.add_argument("source", metavar="NAME_OR_FOLDER", help="a hub name or a local folder")
    load.add_argument("run", help="the run folder to make")
    load.add_argument("--revision", help="a hub model's branch, tag or commit (default: main)")
    load.set_defaults(module="import_model")
    return parser


def _settings(sub: Parser) -> None:
    sub.epilog = OVERRIDE_HELP
    sub.set_defaults(takes_settings=True)


def _config(sub: Parser) -> None:
    _settings(sub)
    sub.add_argument(
        "--config",
        default="modern",
        metavar="PRESET[:SIZE]",
        help="a preset, a .py file or a run folder (default: modern:tiny)",
    )


def _sweep(sub: Parser) -> None:
    add = sub.add_argument
    add(
        "--config",
        default="objectives",
        metavar="SWEEP[:SIZE]",
        help="objectives (the default), masking, scaling, history, published or a .py file",
    )
    add("--workdir", help="the sweep's folder")
    add("--dry-run", action="store_true", help="only list the arms, their steps and their cost")
    add("--workers", type=int, help="runs at once (default: one for each GPU, or else one)")
    add(
        "--slurm",
        nargs="*",
        metavar="OPTION=VALUE",
        help="run as Slurm job arrays with these sbatch options, as in partition=gpu gpus=1",
    )


def _compare(sub: Parser) -> None:
    add = sub.add_argument
    add("runs", nargs="+", metavar="FOLDER", help="a sweep, a run, or a folder of runs")
    add("--task", action="append", default=[], help="a task's file or folder; may be repeated")
    add("--text", help="a corpus to score on (default: the runs' held-out text)")
    add("--format", choices=("table", "csv", "markdown", "latex", "json"), default="table")
    add(
        "--out",
        action="append",
        default=[],
        help="a .html, .csv, .md, .tex or .json file to write; may be repeated",
    )
    add("--overwrite", action="store_true", help="replace those files")


def _run(sub: Parser) -> None:
    sub.add_argument("run", help="the run folder")


def _model(sub: Parser) -> None:
    _run(sub)
    sub.add_argument("--best", action="store_true", help="the best checkpoint, not the latest")
    sub.add_argument("--part", help="of a mixture, the objective to use it as")


def _column(text: str) -> tuple[str, str]:
    role, _, name = text.partition("=")
    if not name:
        raise argparse.ArgumentTypeError("write a role and a column, as in text=review")
    return role.strip().lower(), name.strip()


def _reading(sub: Parser) -> None:
    sub.add_argument(
        "--column",
        type=_column,
        action="append",
        default=[],
        metavar="ROLE=NAME",
        help="a column's name or number from 1, as in text=review or label=2; may be repeated",
    )
    sub.add_argument("--encoding", default="utf-8", help="of the files (default: utf-8)")
    sub.add_argument("--format", help="of a file whose suffix does not say, such as jsonl or conll")
    _add_header_option(sub)


def _add_header_option(sub: Parser) -> None:
    sub.add_argument(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether a table's first row is a header, if that is ambiguous",
    )


def _add_unlabelled_option(sub: Parser) -> None:
    sub.add_argument(
        "--unlabelled",
        action="append",
        metavar="VALUE",
        help="a label that means there is none, as in --unlabelled=-1; none keeps every label",
    )


def _evaluate(sub: Parser) -> None:
    add = sub.add_argument
    add(
        "tasks",
        nargs="*",
        metavar="TASK",
        help="a file or folder; or likelihood, word_order, retrieval or translation",
    )
    add("--text", help="a corpus for those four (default: the run's held-out text)")
    add(
        "--split",
        choices=("dev", "test"),
        default="test",
        help="the data to score on (default: test)",
    )
    add("--floor", action="store_true", help="also score the same model untrained")
    add("--probe", action="store_true", help="do not use a fine-tuned run's own head")
    add("--classifier", choices=("logistic", "naive_bayes", "tree"), help="(default: logistic)")
    add("--tokens", type=int, help="the most to read for the likelihood (default: 500000)")
    add("--window", type=int, help="tokens read at once (default: the model's length)")
    add("--stride", type=int, help="how far the window slides (default: half of it)")
    add("--shots", type=int, help="solved examples before a multiple choice (default: 0)")
    add("--template", help=r"of a prompt, as in 'Q: {question}\nA:'")
    add("--prefix", help="goes before each text that is translated")
    add("--beams", type=int, help="for translation; 1 is greedy (default: 4)")
    _add_unlabelled_option(sub)
    add("--batch-tokens", type=int, help="tokens in a batch, which changes no score")


def _finetune(sub: Parser) -> None:
    sub.add_argument("task", help="a file, or a folder of train, dev and test files")
    sub.add_argument("--workdir", required=True, help="the run folder to make")
    sub.add_argument("--part", help="of a mixture, the objective to tune it as")
    _add_unlabelled_option(sub)
    sub.add_argument("--epochs", type=int, default=3, help="(default: 3)")


def _predict(sub: Parser) -> None:
    sub.add_argument("file", help="a task file, or a .txt file with a text a line")
    sub.add_argument("--out", help="a .jsonl file to write (default: print the rows)")
    sub.add_argument("--overwrite", action="store_true", help="replace that file")
    sub.add_argument(
        "--tokens", type=int, default=100, help="the most in a response (default: 100)"
    )


def _generate(sub: Parser) -> None:
    add = sub.add_argument
    add("--prompt", action="append", help="a text to continue; may be repeated")
    add("--chat", action="store_true", help="reply to each prompt, through the chat template")
    add("--tokens", type=int, default=100, help="the most to add (default: 100)")
    add("--temperature", type=float, default=0.8, help="0 is greedy (default: 0.8)")
    add("--top-k", type=int, help="sample among this many of the likeliest tokens")
    add("--top-p", type=float, help="sample among the fewest that have this much probability")
    add(
        "--stop",
        action="append",
        default=[],
        help=r"end before this text, such as '\n'; may be repeated",
    )
    add("--seed", type=int, default=0)
    add(
        "--at-once",
        type=int,
        default=1,
        help="tokens that diffusion reveals in a pass (default: 1)",
    )


def _translate(sub: Parser) -> None:
    add = sub.add_argument
    add("file", nargs="?", help="a text a line, or a table. A second column holds references")
    add("--text", action="append", help="a text in the place of a file; may be repeated")
    add("--reference", metavar="FILE", help="a reference for each line, for BLEU and chrF")
    add("--columns", metavar="SOURCE,TARGET", help="of a table that has more than two")
    add("--encoding", default="utf-8", help="of the files (default: utf-8)")
    _add_header_option(sub)
    add("--prefix", default="", help="goes before each text, as in 'summarize: '")
    add("--beams", type=int, default=4, help="1 is greedy (default: 4)")
    add(
        "--length-penalty", type=float, default=1.0, help="higher favours longer texts (default: 1)"
    )
    add("--tokens", type=int, help="the most to write for a text (default: the model's length)")
    add("--out", help="a file to write, a line for each text (default: print them)")
    add("--overwrite", action="store_true", help="replace that file")


def _embed(sub: Parser) -> None:
    add = sub.add_argument
    add("file", help="a .txt file with a text a line, or a .csv, .tsv or .jsonl file")
    add("out", help="the .npy file to write")
    add("--layer", type=int, default=-1, help="0 is the embeddings (default: the final states)")
    add("--pooling", default="mean", help="mean, first or last (default: mean)")
    add("--overwrite", action="store_true", help="replace that file")


def _export(sub: Parser) -> None:
    sub.add_argument("out", help="the folder to write")
    sub.add_argument("--bundle", action="store_true", help="a portable StableHLO bundle instead")
    sub.add_argument("--vectors", action="store_true", help="a word2vec text file instead")
    sub.add_argument("--generator", action="store_true", help="ELECTRA's generator instead")
    sub.add_argument("--overwrite", action="store_true", help="replace an earlier export")

"""`pretrax compare`: read the runs, compare them, and write the files that were asked for."""

import json
import shlex
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from pretrax.errors import PretraxError
from pretrax.files import new_file
from pretrax.studies import tables
from pretrax.studies.comparison import comparison_of
from pretrax.studies.redaction import redact_paths
from pretrax.studies.results import read_results

TEXT_FORMATS: dict[str, Callable[[dict[str, Any]], str]] = {
    ".csv": tables.as_csv,
    ".md": tables.as_markdown,
    ".tex": tables.as_latex,
    ".json": lambda comparison: json.dumps(comparison, indent=2) + "\n",
}


def compare(
    paths: Sequence[str | Path],
    tasks: Sequence[str | Path],
    text: str | Path | None,
    out: Sequence[str | Path],
    overwrite: bool,
) -> dict[str, Any]:
    with ExitStack() as stack:
        files = []
        for name in dict.fromkeys(map(str, out)):
            if (suffix := Path(name).suffix.lower()) not in (".html", *TEXT_FORMATS):
                raise PretraxError(
                    f"End {name} in .html, {', '.join(TEXT_FORMATS)}, for its format."
                )
            files.append((suffix, stack.enter_context(new_file(name, suffix, overwrite))))
        results = read_results(paths, tasks, text)
        options = [f"--task={task}" for task in tasks] + [f"--text={text}"] * (text is not None)
        results.commands.append(shlex.join(["pretrax", "compare", *map(str, paths), *options]))
        comparison = comparison_of(results)
        redacted = redact_paths(comparison)
        arms = [
            replace(arm, name=entry["name"])
            for arm, entry in zip(results.arms, redacted["arms"], strict=True)
        ]
        for suffix, file in files:
            if suffix == ".html":
                from pretrax.studies.report import as_html  # matplotlib is slow to import

                written = as_html(redacted, arms)
            else:
                written = TEXT_FORMATS[suffix](redacted)
            file.write(written.encode(errors="backslashreplace"))
    return comparison

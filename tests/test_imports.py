import subprocess
import sys

PROGRAM = """
import importlib, logging, os, pkgutil, sys
logging.basicConfig(filename=sys.argv[1], filemode="w", format="%(message)s")
logging.warning("before")
import pretrax
for module in pkgutil.walk_packages(pretrax.__path__, "pretrax."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
logging.warning("after")
assert "SUBMITIT_LOG_LEVEL" not in os.environ, "workers would lose their logs"
"""


def test_no_module_closes_the_programs_own_log(tmp_path, monkeypatch):
    monkeypatch.delenv("SUBMITIT_LOG_LEVEL", raising=False)
    subprocess.run([sys.executable, "-c", PROGRAM, tmp_path / "log"], check=True)
    lines = (tmp_path / "log").read_text().splitlines()
    assert (lines[0], lines[-1]) == ("before", "after")

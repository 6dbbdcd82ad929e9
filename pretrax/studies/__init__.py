"""Sweeps, and the comparison of runs."""

import importlib
import os

# On import, submitit sets up logging anew, which closes the program's own log files.
# Workers import it for themselves, and keep that set-up.
if "SUBMITIT_LOG_LEVEL" not in os.environ:
    os.environ["SUBMITIT_LOG_LEVEL"] = "NOCONFIG"
    importlib.import_module("submitit")
    del os.environ["SUBMITIT_LOG_LEVEL"]

"""The same as `pretrax train`."""

import sys

from pretrax.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    sys.exit(main())

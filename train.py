"""Meta-train, then test: ``python train.py experiment=omniglot_5w1s trainer.steps=1000``."""

import sys

from metalearn.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    sys.exit(main())

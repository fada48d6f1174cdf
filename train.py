"""torchrun [--nproc-per-node N] train.py [RECIPE] [--section.key VALUE ...]"""

import sys

from minirl.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])

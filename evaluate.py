"""The same as `gcnn-lm evaluate`."""

import sys

from gcnn_lm.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])

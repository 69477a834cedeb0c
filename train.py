"""The same as `gcnn-lm train`."""

import sys

from gcnn_lm.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])

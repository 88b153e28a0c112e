"""`ray job submit -- python jobs/train.py [STUDY [KEY=VALUE]...]`. With no arguments it runs the demo."""

import sys

from raypath.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]] if sys.argv[1:] else ["demo"])

"""`ray job submit -- python jobs/prepare.py STUDY [KEY=VALUE]...`."""

import sys

from raypath.cli import main

if __name__ == "__main__":
    main(["prepare", *sys.argv[1:]])

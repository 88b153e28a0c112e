"""`ray job submit -- python jobs/tune.py STUDY [KEY=VALUE]...`."""

import sys

from raypath.cli import main

if __name__ == "__main__":
    main(["tune", *sys.argv[1:]])

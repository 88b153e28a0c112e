"""`ray job submit -- python jobs/predict.py MODEL COHORT --out DIR [KEY=VALUE]...`."""

import sys

from raypath.cli import main

if __name__ == "__main__":
    main(["predict", *sys.argv[1:]])

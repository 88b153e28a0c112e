"""Frozen ConvNeXt-Tiny on 1,224 oral H&E images (Rahman et al. 2020): five folds, as the mean of seeds 0-2.

    python -m benchmarks.scores.oral_images FOLDER [KEY=VALUE]...

The set has no patient ids, so scores are per image. All images are kept, also identical ones with opposite labels.
"""

import argparse
from pathlib import Path

import numpy as np

import raypath
from benchmarks.scores import real_cohorts

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", help="settings, such as inputs.image.copies=0")
    arguments = parser.parse_args()
    folder = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    study = real_cohorts.images(real_cohorts.real_data(), folder)
    runs = [raypath.train(study, *arguments.overrides, f"seed={seed}") for seed in range(3)]
    duplicates = runs[0].prepared.duplicates
    conflicting = sum(group.conflicts for group in duplicates)
    print(f"{len(duplicates)} groups of identical images, {conflicting} with opposite labels")
    for name in runs[0].results:
        by_seed = np.array([[run.results[name].score(metric) for metric in ("accuracy", "auc")] for run in runs])
        accuracy, auc = by_seed.mean(0)
        print(f"{name:12} accuracy {accuracy:.3f}  AUC {auc:.3f}  by seed {by_seed[:, 1].round(3)}")

"""Accuracy with the shipped defaults on MUSK1, Elephant, Fox and Tiger, on the folds supplied with them.

    python -m benchmarks.models.classic_mil [--repeats 5]

Each of seeds 0-2 is scored on ten folds: on the repeat of its own number, or with --repeats on that many. As in any
study, a tenth of the bags is taken from training for validation. The baseline is `logistic` on each bag's mean.
"""

import argparse

import numpy as np
from sklearn.model_selection import train_test_split

from benchmarks.models.bags import fit, patient
from benchmarks.scores.real_cohorts import real_data


def accuracy(entry: str | dict, name: str, seed: int, repeat: int) -> float:
    """Returns a model's accuracy on one data set, over the ten folds of one repeat."""
    data = np.load(real_data() / f"mil-classic/{name}.npz")
    features = data["X"]
    bag_of = data["bag"]
    labels = data["y"]
    test_fold = data["test_fold"][repeat]
    bags = [patient(number, features[bag_of == number], label) for number, label in enumerate(labels)]
    correct = 0
    for fold in np.unique(test_fold):
        rest = [bags[number] for number in np.flatnonzero(test_fold != fold)]
        test = [bags[number] for number in np.flatnonzero(test_fold == fold)]
        train, val = train_test_split(
            rest, test_size=round(len(bags) / 10), stratify=[bag.label for bag in rest], random_state=seed
        )
        correct += np.sum(fit(entry, train, val, seed).predict(test).argmax(1) == [bag.label for bag in test])
    return correct / len(bags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, choices=range(1, 6))
    repeats = parser.parse_args().repeats
    for name in ("musk1", "elephant", "tiger", "fox"):
        for model in ("abmil", "logistic"):
            accuracies = []
            for seed in range(3):
                for repeat in range(repeats) if repeats else [seed]:
                    accuracies.append(accuracy(model, name, seed, repeat))
            print(f"{name:9}{model:9}{np.mean(accuracies):.3f}  {np.round(accuracies, 3)}", flush=True)


if __name__ == "__main__":
    main()

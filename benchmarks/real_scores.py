"""Five-fold scores on real cohorts with the shipped defaults, as the mean of seeds 0-2.

    python -m benchmarks.real_scores CASE FOLDER

Beside raypath's models stands a plain baseline on the same folds and text: scikit-learn's logistic regression on TF-IDF
of words and pairs, and for the lung cases its product with one on quantile-scaled image features. Text gets C=10, since
at scikit-learn's default it underfits and would be too easy to beat.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import QuantileTransformer

import raypath
from benchmarks import real_cohorts
from raypath.evaluation.metrics import Predictions, scores
from raypath.pipeline.prepare import Prepared

TEXT_MODELS = "models=[tfidf, logistic, abmil]"
CASES = {
    "unmasked": (real_cohorts.reports, [TEXT_MODELS, "inputs.report.mask=false"]),
    "masked": (real_cohorts.reports, [TEXT_MODELS]),
    "by-hospital": (real_cohorts.reports, ["models=[tfidf, logistic]", "split.by=site"]),
    "lung": (real_cohorts.lung, ["models=[mpath_net, logistic, ensemble]"]),
}
SEEDS = (0, 1, 2)


def plain_baseline(prepared: Prepared) -> Predictions:
    patients = {patient.id: patient for patient in prepared.patients}
    rows = {"report": {name: patient.read_text("report") for name, patient in patients.items()}}
    steps = {"report": [TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)]}
    if "image" in prepared.plan.listings:
        rows["image"] = {name: patient.read("image").features.mean(0) for name, patient in patients.items()}
        steps["image"] = [
            SimpleImputer(strategy="median"),
            QuantileTransformer(n_quantiles=100, output_distribution="normal"),
        ]
    labels, products, folds = [], [], []
    for fold in prepared.plan.folds:
        known, product = fold.train + fold.val, 1
        for name, own in rows.items():
            model = make_pipeline(
                *steps[name],
                LogisticRegression(C=10 if name == "report" else 1, class_weight="balanced", max_iter=2000),
            )
            model.fit([own[p] for p in known], [patients[p].label for p in known])
            product = product * model.predict_proba([own[p] for p in fold.test])
        products.append(product / product.sum(1, keepdims=True))
        labels += [patients[p].label for p in fold.test]
        folds += [fold.name] * len(fold.test)
    return Predictions(np.array(labels), np.vstack(products), np.array(folds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    write, overrides = CASES[arguments.case]
    arguments.folder.mkdir(parents=True, exist_ok=True)
    study, found = write(real_cohorts.real_data(), arguments.folder), defaultdict(list)
    for seed in SEEDS:
        trained = raypath.train(study, *overrides, f"seed={seed}")
        predictions = {name: result.predictions for name, result in trained.results.items()}
        for name, own in (predictions | {"plain baseline": plain_baseline(trained.prepared)}).items():
            found[name].append([scores(own)[metric][0] for metric in ("accuracy", "auc")])
    for name, by_seed in found.items():
        accuracy, auc = np.mean(by_seed, axis=0)
        print(f"{name:20} accuracy {accuracy:.3f}  AUC {auc:.3f}  by seed {np.round(by_seed, 3)[:, 0]}")


if __name__ == "__main__":
    main()

"""How often intervals hold the truth and tests find a difference, for fixed predictors of 300 patients.

    python -m benchmarks.scores.error_rates

Predictors err independently, which is the hardest case for a paired test to find a gap in.
"""

import numpy as np
from scipy.special import expit, ndtr, ndtri

from raypath.evaluation.comparisons import differences
from raypath.evaluation.intervals import Bootstrap
from raypath.evaluation.metrics import METRICS, Predictions

PATIENTS, ACCURACY, GAP = 300, 0.8, 0.12


def error_rates(simulations: int) -> dict[str, np.ndarray]:
    """Per metric, the shares of simulations in which each of three things happened."""
    rng, outcomes = np.random.default_rng(0), []
    # Two balanced normal classes: every metric but AUC equals the accuracy.
    truth = dict.fromkeys(METRICS, ACCURACY) | {"auc": ndtr(np.sqrt(2) * ndtri(ACCURACY))}
    for seed in range(simulations):
        labels = rng.integers(2, size=PATIENTS)
        models = []
        for accuracy in (ACCURACY, ACCURACY, ACCURACY - GAP):
            score = expit(rng.normal((2 * labels - 1) * ndtri(accuracy)))
            models.append(
                Bootstrap([Predictions(labels, np.stack([1 - score, score], 1), np.zeros(PATIENTS))], "ab", seed)
            )
        covered = [own.low <= truth[own.metric] <= own.high for own in models[0].estimates()]
        outcomes.append(
            [covered, *([own.p < 0.05 for own in differences(models[0], other, seed)] for other in models[1:])]
        )
    return dict(
        zip(("interval holds the truth", "equal models differ", "gap is found"), np.mean(outcomes, axis=0), strict=True)
    )


if __name__ == "__main__":
    print(" " * 25, *(f"{metric[:9]:>9}" for metric in METRICS))
    for event, shares in error_rates(2000).items():
        print(f"{event:25}", *(f"{share:9.1%}" for share in shares))

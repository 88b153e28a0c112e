"""The learners by name."""

from raypath.models.classical.learners import boosting, forest, knn, logistic, svm
from raypath.models.classical.learners.base import Learner
from raypath.models.classical.linear import CHOICES_OF_C

LEARNERS = {
    "logistic": Learner(logistic.fit, logistic.scores, {"c": CHOICES_OF_C}, is_calibrated=True),
    "knn": Learner(knn.fit, knn.scores, {"neighbours": (1, 3, 5, 11, 25)}),
    "svm": Learner(svm.fit, svm.scores, {"c": (0.3, 1, 10), "gamma": (0.25, 1)}),
    "random_forest": Learner(forest.fit, forest.scores, {"min_leaf": (5, 1)}),
    "xgboost": Learner(boosting.fit, boosting.scores, {"depth": (1, 3)}),
}

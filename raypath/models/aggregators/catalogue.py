"""Builds an aggregator by name."""

from raypath.models.aggregators.base import Aggregator
from raypath.registry import AGGREGATORS
from raypath.study.model_settings import AGGREGATORS_WITH_A_MAXIMUM


def build_aggregator(name: str, features: int, classes: int, max_pooling: str) -> Aggregator:
    """Builds an aggregator, with the published or the smooth maximum as the setting `max_pooling` says."""
    if max_pooling == "published" and name in AGGREGATORS_WITH_A_MAXIMUM:
        return AGGREGATORS[name](features, classes, smooth=False)
    return AGGREGATORS[name](features, classes)

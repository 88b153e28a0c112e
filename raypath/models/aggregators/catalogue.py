"""The aggregators by name."""

from collections.abc import Callable
from functools import partial

from raypath.models.aggregators.abmil import Abmil, Acmil
from raypath.models.aggregators.base import Aggregator
from raypath.models.aggregators.clam import Clam
from raypath.models.aggregators.dsmil import Dsmil
from raypath.models.aggregators.pooling import MaxMil, MeanMil, Projection
from raypath.models.aggregators.transmil import TransMil

AGGREGATORS: dict[str, Callable[[int, int], Aggregator]] = {
    "mean_mil": MeanMil,
    "max_mil": MaxMil,
    "abmil": Abmil,
    "acmil": Acmil,
    "transmil": TransMil,
    "dsmil": Dsmil,
    "clam": Clam,
    "projection": Projection,
}
_WITH_PUBLISHED_MAXIMUM: dict[str, Callable[[int, int], Aggregator]] = {
    "max_mil": partial(MaxMil, smooth=False),
    "dsmil": partial(Dsmil, smooth=False),
}


def build_aggregator(name: str, features: int, classes: int, max_pooling: str) -> Aggregator:
    """A new aggregator, in the form that the setting `max_pooling` names."""
    if max_pooling == "published" and name in _WITH_PUBLISHED_MAXIMUM:
        return _WITH_PUBLISHED_MAXIMUM[name](features, classes)
    return AGGREGATORS[name](features, classes)

"""The aggregators by name."""

from collections.abc import Callable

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

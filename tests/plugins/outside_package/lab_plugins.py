"""One plugin of each kind, as another package would write them."""

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import softmax
from torch import nn

from raypath.inputs.arrays import ArrayRecipe
from raypath.models.aggregators.base import Aggregator, Summary
from raypath.models.base import Model, labels_of
from raypath.models.fusion.fusions import Fusion
from raypath.models.pooled import Pooler
from raypath.study.input_choice import FileInput
from raypath.study.model_choice import ModelChoice


class SoftMean(Aggregator):
    def __init__(self, features, classes):
        super().__init__()
        self.width = features
        self.score, self.classifier = nn.Linear(features, 1), nn.Linear(features, classes)

    def forward(self, bags, labels=None):
        attention = bags.hide_padding(self.score(bags.features)).softmax(1)
        vector = (attention.mT @ bags.features)[:, 0]
        return Summary(vector, self.classifier(vector), attention)


class Sum(Fusion):
    width = 16

    def __init__(self, shapes):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(shape.width, self.width, bias=False) for shape in shapes)

    def forward(self, branches):
        return sum(layer(branch.vector) for layer, branch in zip(self.layers, branches, strict=True))


class CentroidSettings(ModelChoice):
    sharpness: float = 1.0


class Centroid(Model[CentroidSettings]):
    def _fit(self, train, val, context):
        self._pooler, _ = Pooler.fit(self.inputs, train)
        members = np.eye(len(self.classes))[labels_of(train)].T
        self._centres = members @ self._pooler(train) / members.sum(1, keepdims=True).clip(1)
        return []

    def _predict(self, patients):
        return softmax(-self.settings.sharpness * cdist(self._pooler(patients), self._centres), axis=1)

    def _state(self):
        return {"centres": self._centres, **self._pooler.state()}

    def _restore(self, state):
        self._centres, self._pooler = state["centres"], Pooler.restore(self.inputs, state)


def colours():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


class SpectraSettings(FileInput):
    bands: int = 8


class Spectra(ArrayRecipe):
    settings: SpectraSettings

    def read(self, file):
        return np.load(file)[..., : self.settings.bands]

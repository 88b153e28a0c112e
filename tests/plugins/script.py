"""A user's script, which mixes an installed package's plugins with its own, and sweeps, trains and predicts on Ray."""

import json
import sys
from pathlib import Path

import numpy as np
from torch import nn

import raypath
from raypath.models.base import Model
from raypath.registry import AGGREGATORS, INPUTS
from raypath.study.model_choice import ModelChoice


@raypath.register_encoder("script_colours")
class RedAndGreen(nn.Module):
    def forward(self, images):
        return images[:, :2].mean((2, 3))


@raypath.register_aggregator("script_mil")
class Doubled(AGGREGATORS["lab_mil"]):
    def forward(self, bags, labels=None):
        summary = super().forward(bags, labels)
        return summary._replace(logits=2 * summary.logits)


@raypath.register_input("script_peaks")
class Peaks(INPUTS["lab_spectra"]):
    def read(self, file):
        return super().read(file).max(0)


class RedSettings(ModelChoice):
    certainty: float = 0.6


@raypath.register_model("script_red")
class Red(Model[RedSettings]):
    """Calls a red image the first class."""

    def _fit(self, train, val, context):
        return []

    def _predict(self, patients):
        is_red = np.array([patient.read("script").features[0, 0] > 0.5 for patient in patients])
        first = np.where(is_red, self.settings.certainty, 1 - self.settings.certainty)
        return np.column_stack([first, 1 - first])

    def _state(self):
        return {}

    def _restore(self, state):
        pass


study = Path(sys.argv[1])
tuned = raypath.tune(study)
raypath.predict(study.parent / "out/models/stack", study.parent / "cohort.csv", study.parent / "predicted")
first = tuned.trained.prepared.patients[0]
found = {
    "widths": {name: first.read(name).features.shape[1] for name in first.bags},
    "trials": [[trial.values["aggregator"], trial.status] for trial in tuned.trials],
    "models": list(tuned.trained.results),
}
(study.parent / "found.json").write_text(json.dumps(found))

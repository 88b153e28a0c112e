"""The default fusion and its verdict on the real lung cases."""

import numpy as np
import pytest

from benchmarks.scores import real_cohorts
from raypath.encoders.texts import PassageEncoder
from raypath.experiment.experiment import Experiment
from raypath.experiment.fitting import fit_and_score
from raypath.storage.bags import Bag
from tests.builders import in_process, prepare_here

pytestmark = pytest.mark.slow


def test_the_lung_reports_add_to_the_image_only_through_the_hospital(real_data, tmp_path, monkeypatch):
    # A stack reads the words of a report, so embedding them would only cost minutes.
    monkeypatch.setattr(PassageEncoder, "__call__", lambda encoder, texts: [Bag(np.zeros((1, 1))) for _ in texts])
    prepared = prepare_here(real_cohorts.lung(real_data, tmp_path), "models=[stack]")
    found = fit_and_score(Experiment.of(prepared), prepared.study.candidates, in_process())
    accuracies, unseen = (
        {name: result.score("accuracy") for name, result in results.items()}
        for results in (found.results, found.unseen_hospitals.results)
    )
    assert accuracies["stack"] > accuracies["stack-image"] + 0.005
    assert unseen["stack-report"] < 0.62 < 0.7 < accuracies["stack-report"]
    assert unseen["stack"] == pytest.approx(unseen["stack-image"], abs=0.005)
    assert found.verdict.tone == "unclear"
    assert "the hospital, which alone predicts the label" in found.verdict.answer
    assert "With hospitals held out" in str(found.verdict)

"""The code of a registered model. MLflow runs this file on loading it, so nothing is pickled."""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel, PythonModelContext

if (_packed := Path(__file__).parent / "code/raypath.zip").exists():  # it is not there while the model is saved
    sys.path.insert(0, str(_packed))

from raypath.inputs.spread import InProcess
from raypath.models.bundle import load_model
from raypath.pipeline.answers import answer
from raypath.pipeline.new_cohort import read_new_cohort
from raypath.study.prediction_settings import PredictionSettings
from raypath.study.tables import parquet_table


class RaypathModel(PythonModel):
    """Takes rows like a cohort's, naming raw files, and gives a row per patient."""

    def load_context(self, context: PythonModelContext) -> None:
        self._model = replace(load_model(context.artifacts["model"]), prepares_patients=True)

    def predict(self, context: PythonModelContext, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        table = parquet_table(str(Path.cwd() / "model_input"), model_input.astype("string").to_parquet(index=False))
        cohort = read_new_cohort(self._model.card, table, PredictionSettings(label="none"))
        with tempfile.TemporaryDirectory() as scratch:
            _, answers = answer(self._model, cohort, scratch, InProcess())
        return pd.DataFrame([own.row(self._model.card.classes) for own in answers])


set_model(RaypathModel())

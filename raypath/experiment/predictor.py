"""Predicts from a DataFrame in the calling process. Registered MLflow models run this."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import pandas as pd

from raypath.experiment.inference import answer
from raypath.experiment.new_cohort import read_new_cohort
from raypath.inputs.executor import InProcess
from raypath.models.saving.saved_model import load_model
from raypath.study.prediction_settings import PredictionSettings
from raypath.tables.table import parquet_table


class Predictor:
    """A saved model that prepares raw files itself, without Ray. It keeps none of what it prepares."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._model = replace(load_model(folder), prepares_patients=True)

    def predict(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Returns a row per patient, from rows like a cohort's. Relative paths start at the working folder."""
        # Floats stay numbers: as text, 1.125 could be taken for 1125 written with a point for thousands.
        as_text = dict.fromkeys(rows.select_dtypes(exclude="floating").columns, "string")
        table = parquet_table(str(Path.cwd() / "model_input"), rows.astype(as_text).to_parquet(index=False))
        cohort = read_new_cohort(self._model.card, table, PredictionSettings(label="none"))
        with tempfile.TemporaryDirectory() as scratch:
            _, predictions = answer(self._model, cohort, scratch, InProcess())
        return pd.DataFrame([prediction.columns() for prediction in predictions])

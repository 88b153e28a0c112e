import pandas as pd
import pytest


@pytest.fixture(scope="session")
def real_texts(real_data):
    reports = pd.read_parquet(real_data / "tcga-reports" / "reports.parquet")
    return list(reports.text[reports.n_chars >= 100][::5])

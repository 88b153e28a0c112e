import pandas as pd

import raypath
from tests.builders import train_here, write_study


def test_a_dataframes_floats_are_numbers_whatever_marks_the_training_table_had(tmp_path):
    rows = [{"id": f"p{n}", "label": "ab"[n % 2], "level": f"{n + 5 * (n % 2)},5", "grade": n % 3} for n in range(20)]
    inputs = {"lab": {"kind": "table", "columns": ["level", "grade"], "categorical": ["grade"]}}
    train_here(write_study(tmp_path, rows, inputs, models=["logistic"], controls=False, case_pages=0))
    predictor = raypath.Predictor(tmp_path / "out/models/logistic")
    from_floats = predictor.predict(pd.DataFrame({"id": [1, 2], "level": [1.125, 9.125], "grade": [2.0, None]}))
    from_text = predictor.predict(pd.DataFrame({"id": ["1", "2"], "level": ["1,1250", "9,1250"], "grade": ["2", ""]}))
    pd.testing.assert_frame_equal(from_floats, from_text)

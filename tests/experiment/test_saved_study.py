import json

from raypath.experiment.saved_study import open_saved_study
from tests.builders import in_process, train_here, write_study


def test_a_table_is_read_again_as_its_saved_model_read_it(tmp_path):
    inputs = {"clinical": {"kind": "table", "columns": ["size"]}}
    path = write_study(tmp_path, [], inputs, models=[{"model": "logistic", "c": 1}], controls=False, case_pages=0)
    rows = [f"p{number};{'ab'[number % 2]};1.{250 + 7 * number};{60 + number},5" for number in range(12)]
    (tmp_path / "cohort.csv").write_text("\n".join(["id;label;size;weight", *rows]))
    train_here(path)

    def first_size():
        return open_saved_study(path, backend=in_process()).patients["p0"].read("clinical").features.item()

    assert first_size() == 1250
    for file in (tmp_path / "out/models").rglob("model.json"):
        card = json.loads(file.read_text())
        del card["recipes"]["clinical"]["thousands_points"]  # as in model format 1
        file.write_text(json.dumps(card))
    assert first_size() == 1.25

"""Columns that give away the label or the patient."""

import re

import numpy as np
import pytest

import raypath
from raypath.inputs.table.leaks import LeakCheck, SortedColumns
from tests.builders import write_study

RNG = np.random.default_rng(0)
LABELS = np.arange(90) % 3
FAIR = {
    "age_at_diagnosis": RNG.choice(30_000, 90, replace=False) + 3000 * LABELS,
    "sex": RNG.choice(["F", "M"], 90),
    "number_of_nodes": RNG.integers(20, size=90),
    "stage": np.where(RNG.random(90) < 0.7, LABELS, RNG.integers(3, size=90)),
    "Age.at.diagnosis": RNG.integers(30, 90, 90),
    "body_mass_index": RNG.normal(25, 4, 90).round(2),
    "lipid": RNG.normal(size=90).round(3),
}
LEAKS = {
    "code": (np.array(["x", "y", "z"])[LABELS], "alone tells"),
    "blurred": (np.where(RNG.random(90) < 0.3, "", np.array(["x", "y", "z"])[LABELS]), "alone tells"),
    "PatientID": (RNG.integers(30, size=90), "identifies the patient"),
    "coded": (LABELS + 1, "alone tells"),
    "grade": (np.where(LABELS == 1, RNG.choice(["low", "high"], 90), ""), "alone tells 'lusc'"),
    "marker": ((LABELS == 2) * 5 + RNG.random(90), "alone tells 'other'"),
    "stratum": ([f"{['LUAD', 'LUSC', 'Other'][label]}|c{n % 10}" for n, label in enumerate(LABELS)], "spells out"),
    "TaskIII": (RNG.choice(["a", "b"], 90), "named like a diagnosis"),
    "path": ([f"images/{n}.png" for n in range(90)], "like an id"),
    "MRN": (RNG.integers(10**8, size=90), "identifies the patient"),
    "row": (RNG.permutation(90), "identifies the patient"),
}


def problems_of(folder, columns, labels=LABELS, **settings):
    rows = [
        {"id": f"p{n}", "label": ["luad", "lusc", "other"][label]}
        | {name: values[n] for name, values in columns.items()}
        for n, label in enumerate(labels)
    ]
    return raypath.check(write_study(folder, rows, {"table": {"kind": "table", "columns": ["*"]} | settings})).problems


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_refused_unless_allowed_by_name(name, tmp_path):
    values, cause = LEAKS[name]
    (problem,) = problems_of(tmp_path, FAIR | {name: values})
    assert f"column '{name}'" in problem
    assert cause in problem
    assert problems_of(tmp_path, FAIR | {name: values}, allow="*")
    assert not problems_of(tmp_path, FAIR | {name: values}, allow=name)


@pytest.mark.parametrize("patients", [12, 30, 90])
def test_chance_makes_no_leak_among_hundreds_of_columns(patients, tmp_path):
    rng = np.random.default_rng(patients)
    columns = {
        f"x{n}": rng.integers(2 + n % 5, size=patients) if n % 2 else rng.normal(size=patients) for n in range(600)
    }
    assert not problems_of(tmp_path, columns, LABELS[:patients])


def test_one_patients_row_under_several_ids_must_be_explained(tmp_path):
    copied = {name: values[np.arange(90) % 45] for name, values in FAIR.items() if name != "stage"}
    (problem,) = problems_of(tmp_path, copied)
    assert "90 patients have only 45 distinct rows" in problem
    assert problems_of(tmp_path, copied | {"blur": RNG.random(90)}) == [problem]
    assert not problems_of(tmp_path, copied, identical_rows="same_patient")
    assert not problems_of(tmp_path, {name: FAIR[name] for name in ("sex", "stage")})


def test_ndb_ufes_columns_that_restate_the_diagnosis_are_refused(real_data, tmp_path):
    study = write_study(tmp_path, [{}], {"table": {"kind": "table", "columns": ["*"]}})
    real = [f"cohort={real_data}/ndb-ufes/clinical.csv", "patient=origin_id", "label=origin_diagnosis"]
    refused = {re.search(r"column '(\w+)'", problem)[1] for problem in raypath.check(study, *real).problems}
    assert refused == {"patch_diagnoses", "stratification_key"}
    clinical = (
        "[gender, skin_color, age_group, tobacco_use, alcohol_consumption, sun_exposure, localization, larger_size]"
    )
    for columns in (clinical, clinical.replace("]", ", patch_count]")):
        (problem,) = raypath.check(study, *real, f"inputs.table.columns={columns}").problems
        assert "identical_rows" in problem


def test_a_rare_yes_among_many_a_no_does_not_spell_out_a_label(tmp_path):
    labels, values = (np.where(RNG.random(500) < 0.05, "yes", "no").tolist() for _ in range(2))
    rows = [{"id": n, "label": labels[n], "diabetes": values[n], "relapsed": labels[n]} for n in range(500)]
    (problem,) = raypath.check(write_study(tmp_path, rows, {"t": {"kind": "table", "columns": "*"}})).problems
    assert "'relapsed' spells out the label" in problem


def test_a_gene_named_like_an_identifier_is_accepted(tmp_path):
    rng = np.random.default_rng(0)
    genes = {"IDS": rng.normal(size=90), "rna_IDS": rng.lognormal(8, 1, 90).astype(int), "NO": rng.normal(size=90)}
    assert not problems_of(tmp_path, genes)
    for name in ("IDS", "patient_ids", "No"):
        (problem,) = problems_of(tmp_path, {name: rng.integers(10**7, 10**8, 90)})
        assert "identifies the patient" in problem


@pytest.mark.parametrize(("patients", "rare"), [(24, 12), (24, 5), (55, 5)])
def test_chance_refuses_no_gene_among_a_hundred_thousand(patients, rare):
    rng, labels = np.random.default_rng(0), np.where(np.arange(patients) < rare, "a", "b")
    size = (35_000, patients)
    genes = np.vstack(
        [rng.normal(size=size), rng.random(size) < rare / patients, rng.integers(patients + 6, size=size)]
    )
    assert not LeakCheck(labels, len(genes)).leaks([f"G{n}" for n in range(len(genes))], SortedColumns(genes))


def test_a_pattern_allows_a_wide_tables_measurements_but_no_copy_of_the_label(tmp_path):
    rng = np.random.default_rng(0)
    genes = {f"G{n}": rng.random(90).round(4) + 2 * (n < 60) * (LABELS == 1) for n in range(300)}
    problems = problems_of(tmp_path, genes | {"coded": LABELS})
    assert len(problems) == 11
    assert "'coded'" in problems[0]
    (problem,) = problems_of(tmp_path, genes | {"coded": LABELS}, allow="*")
    assert "'coded'" in problem

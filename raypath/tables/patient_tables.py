"""Reads tables about patients as the GDC, cBioPortal, STAMP and CLAM lay them out."""

from collections.abc import Collection

from raypath.tables.cell_text import folded
from raypath.tables.table import Table, no_id_column, read_table

# The GDC's `case_id` is a UUID, so its barcode columns come first.
ID_COLUMNS = ("cases.submitter_id", "case_submitter_id", "bcr_patient_barcode", "patient_id", "patient", "case_id")
_IS_PRIMARY = "diagnoses.diagnosis_is_primary_disease"


def read_joined(uri: str, id_column: str, patients: Collection[str], table_id_column: str | None = None) -> Table:
    """Reads a table to join to a cohort, with its ids under the cohort's name for them.

    Args:
        uri: The table.
        id_column: The cohort's id column.
        patients: The cohort's ids.
        table_id_column: The table's id column. By default, whichever of `id_column` and the usual names holds the
            most of `patients`.
    """
    wanted = [table_id_column] if table_id_column else list(dict.fromkeys([id_column, *ID_COLUMNS]))
    table = read_table(uri, *wanted)
    candidates = [column for column in map(table.find, wanted) if column]
    if not candidates:
        raise no_id_column(uri, wanted, list(table.columns))
    best = max(candidates, key=lambda column: len(set(table.columns[column]).intersection(patients)))
    replaced = {best, *table.matching(id_column)}
    others = {name: name for name in table.columns if name not in replaced}
    return primary_diagnoses(table.with_columns({id_column: best} | others), id_column)


def primary_diagnoses(table: Table, id_column: str) -> Table:
    """Drops the GDC's rows about a patient's earlier and later tumours, if it has one about the tumour under study."""
    if not table.find(_IS_PRIMARY):
        return table
    ids = table.cells(id_column)
    primary = [folded(cell) == "true" for cell in table.cells(_IS_PRIMARY)]
    described = {patient for patient, is_primary in zip(ids, primary, strict=True) if is_primary}
    return table.among([row for row, patient in enumerate(ids) if primary[row] or patient not in described])

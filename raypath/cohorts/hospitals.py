"""Looks up patients' hospitals by the site codes in their TCGA barcodes."""

from collections import Counter
from collections.abc import Collection

from raypath.cohorts import tcga
from raypath.cohorts.account import Account
from raypath.cohorts.records import first_column
from raypath.errors import InputError
from raypath.tables.cell_text import folded
from raypath.tables.table import read_table

_CODE_COLUMNS = ("site", "tss", "tss code", "code")
_HOSPITAL_COLUMNS = ("hospital", "medical_center", "source site")


def hospitals_of(patients: Collection[str], uri: str, account: Account) -> dict[str, str]:
    """Returns each TCGA patient's hospital. A code that the table lacks counts as a separate hospital."""
    by_code = _read_hospitals_by_code(uri)
    codes = {patient: tcga.site_of(patient) or "" for patient in patients}
    if not_barcodes := [patient for patient, code in codes.items() if not code]:
        raise InputError(
            f"{uri}: --hospitals takes site codes from TCGA barcodes, and '{not_barcodes[0]}' is none. "
            "Carry your own column along instead, as in --keep hospital=centre."
        )
    unlisted_codes = Counter(code for code in codes.values() if code not in by_code)
    for code, count in sorted(unlisted_codes.items()):
        account.notes.append(f"{uri} lacks the code {code}, so the hospital of {count} patients is 'site {code}'.")
    return {patient: by_code.get(code, f"site {code}") for patient, code in codes.items()}


def _read_hospitals_by_code(uri: str) -> dict[str, str]:
    table = read_table(uri, *_CODE_COLUMNS)
    codes = table.cells(first_column(table, _CODE_COLUMNS) or _CODE_COLUMNS[0])
    hospitals = table.categories(first_column(table, _HOSPITAL_COLUMNS) or _HOSPITAL_COLUMNS[0])
    by_code: dict[str, str] = {}
    for row, (cell, hospital) in enumerate(zip(codes, hospitals, strict=True)):
        if not cell or not hospital:
            continue
        code = cell.upper().removesuffix(".0").zfill(2)  # a code has two characters, so 5 can only be 05
        first = by_code.setdefault(code, hospital)
        if folded(first) != folded(hospital):
            raise InputError(f"{table.at(row)}: the code {code} is both '{first}' and '{hospital}'. Remove one row.")
    return by_code

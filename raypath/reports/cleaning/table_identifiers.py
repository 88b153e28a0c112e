"""Removes identifiers from tables, where no colon joins a name or a number to its label."""

import re
from collections import Counter

from raypath.reports.cleaning.identifiers import IDENTIFIER

_LABEL = re.compile(
    r"""(?ix) (?: (?:patient(?:'?s)?|pt|first|last|family|given|full|middle|maiden|sur|fore)\ ?names? (?:\ ?\(.*)?
    | names? (?:\ ?\(.*|\ of\ patient)? | patient | (?-i:Pt) | client | initials
    | (?:(?:\w+ing|ref|staff|primary|resident|consultant)\ )?
      (?:physician|pathologist|surgeon|provider|doctor|clinician|consultant) (?:\ name|\(s\))?
    | attending | resident | nurse | (?:signed|requested|reported|verified|referred|ordered|reviewed)\ by | signature
    | mrn? | ssn | nhs | urn? | pid | id | identifier | dob | born | birth\ ?(?:date|day) | date\ of\ birth (?:\ ?\(.*)?
    | accession | (?:medical\ )?record | (?:\w+\ )?address | street | city | zip(?:\ code)? | post(?:al\ )?code
    | (?:tele)?phone | tel | fax | e-?mail
    | (?:accession|account|acct|case|patient|pt|hospital|nhs|mrn?|(?:medical\ |med\ )?rec(?:ord)?|encounter|chart|unit
        |visit|lab|order|insurance|social\ security|phone|id) \ ?(?:number|no|nr|num|id|\#) )"""
)
_CLINICAL = re.compile(
    r"""(?ix)\b(?: tests?|assay|markers?|biomarkers?|antibody|antigen|stain(?:s|ed|ing)?|clone|genes?|results?
    | findings?|status|interpretation|intensity|score|diagnos[ie]s|histolog\w+|specimen|procedure|grade|stage
    | margins?|tumou?r|nodes?
    | positive|negative|equivocal|present|absent|receptor|er|pg?r|her-?2|ki-?67|[a-z]{4,20}oma|sex|gender|male|female
    | age|copies|cells|count|laterality|invasion|pathology|report|benign|malignant|left|right
    | (?:cd|ck|p|pax|ttf|sox|gata|mlh|msh|pms)-?\d{1,3} | vimentin|desmin|\w*keratin|\w*cadherin|napsin )\b"""
)
_NAME_OR_NUMBER = re.compile(
    r"(?:(?:[^\W\da-z][^\W\d]*|van|von|de|der|la)(?:[ ,.'’^-]{1,2}|$)){1,6}|[A-Za-z]{0,4}[ #-]?(?:\d[ /-]?){5,20}\w?"
)
_RESULT_HEADING = re.compile(r"(?i)results?|interpretation|intensity|score")
_SUBJECT_HEADING = re.compile(r"(?i)\b(?:tests?|assay|(?:bio)?markers?|antibody|antigen|stain|genes?|age|sex|gender)\b")
_NUMBER_HEADING = re.compile(r"(?i)(?:specimen|sample|slide|block|report|biopsy|path\w*) ?(?:id|no\.?|number|#):?")
_LONG_NUMBER = re.compile(r"[A-Za-z]{0,4}[ -]?(?:\d{1,4}[/-])?\d{5,20}(?:[/-]?\w{1,3})?")
_MAX_CELL_CHARS = 80


def is_identifier_label(cell: str) -> bool:
    """Whether a cell says that the one under or beside it identifies someone."""
    return len(cell) <= _MAX_CELL_CHARS and bool(_LABEL.fullmatch(cell.replace(".", "").strip(": ")))


def is_clinical(cell: str) -> bool:
    """Whether a cell has a word that no name or number would."""
    return bool(_CLINICAL.search(cell))


def starts_clinical(cell: str) -> bool:
    """Whether a cell's first word is clinical. A name may end in such a word, as Mary Left does."""
    return bool(_CLINICAL.match(cell))


def names_tests(header: list[str]) -> bool:
    """Whether a first column headed "Name" lists tests: the table has results, and no other column says of what."""
    first, *others = header
    if first.lower() != "name" or not any(map(_RESULT_HEADING.fullmatch, others)):
        return False
    return not any(is_identifier_label(heading) or _SUBJECT_HEADING.search(heading) for heading in others)


def without_identifiers(header: list[str], body: list[list[str]], removed: Counter[str]) -> list[list[str]]:
    """Empties the cells that identify someone. `header` has "" for each column if the table has none."""
    is_about_people = any(map(is_identifier_label, header))
    kept = []
    for row in body:
        is_table = len(body) > 1 or len(row) > 2
        has_identifier = any(is_identifier_label(cell) or _is_identifier(cell) for cell in row)
        is_suspect = is_about_people or (is_table and has_identifier)
        cells = []
        for cell, above, left in zip(row, header, ["", *row], strict=False):
            if is_identifier_label(cell) and len(row) > 1:
                cells.append("")
            elif cell and _identifies(cell, above, left, is_suspect=is_suspect):
                removed["identifier"] += 1
                cells.append("")
            else:
                cells.append(cell)
        kept.append(cells)
    return kept


def _is_identifier(cell: str) -> bool:
    """Whether a cell is an identifier by its content alone, such as a date or "MRN: 4711"."""
    if len(cell) > _MAX_CELL_CHARS:
        return False
    label, _, value = cell.partition(":")
    if is_identifier_label(label) and _is_name_or_number(value.strip()):
        return True
    return bool(IDENTIFIER.fullmatch(cell))


def _is_name_or_number(cell: str) -> bool:
    return len(cell) <= _MAX_CELL_CHARS and bool(_NAME_OR_NUMBER.fullmatch(cell)) and not is_clinical(cell)


def _identifies(cell: str, above: str, left: str, *, is_suspect: bool) -> bool:
    """Whether a cell identifies someone, given its heading `above` and the cell to its `left`.

    `is_suspect` says that its row or table holds other identifiers.
    """
    if is_identifier_label(above):
        return not (above.lower() == "name" and is_clinical(cell))  # a column of antibodies may be headed so too
    # After a redacted name, the next cell is the next field.
    if is_identifier_label(left) and not re.search(r"[^\W\d]:", cell) and len(cell) <= _MAX_CELL_CHARS:
        return not starts_clinical(cell) or any(map(str.isdigit, cell))
    if _is_identifier(cell):
        return True
    # Under "Specimen ID", a long number is the case's, whereas "A" or "2" names a part.
    if _LONG_NUMBER.fullmatch(cell) and _NUMBER_HEADING.fullmatch(above or left):
        return True
    # Beside an identifier, what looks like a name or a long number goes unless its label shows it to be clinical.
    return is_suspect and _is_name_or_number(cell) and not is_clinical(above or left)

"""What TCGA's barcodes say, as in TCGA-BP-4963-01Z-00-DX1: site BP, sample type 01, diagnostic slide 1."""

import re
from dataclasses import dataclass

_CASE = r"(?<![A-Z0-9])TCGA-([A-Z0-9]{2})-[A-Z0-9]{4}(?![A-Z0-9])"
_SLIDE = _CASE + r"-(?P<sample>\d\d)[A-Z]?-[A-Z0-9]{2,3}-(?P<section>DX|TS|BS|MS)[A-Z0-9]*"
_FIRST_NORMAL_SAMPLE_TYPE = 10


@dataclass(frozen=True)
class Slide:
    """A slide's barcode, and what it tells of the tissue."""

    barcode: str
    frozen: bool
    normal: bool


def case_in(name: str) -> str | None:
    """The patient's barcode, if the name holds one."""
    found = re.search(_CASE, name.upper())
    return found[0] if found else None


def site_of(patient: str) -> str | None:
    """The code of the site that sent the tissue."""
    found = re.fullmatch(_CASE, patient.upper())
    return found[1] if found else None


def slide_in(name: str) -> Slide | None:
    """The slide's barcode, if the name holds one."""
    found = re.search(_SLIDE, name.upper())
    if not found:
        return None
    return Slide(found[0], frozen=found["section"] != "DX", normal=int(found["sample"]) >= _FIRST_NORMAL_SAMPLE_TYPE)


def without_programme(label: str) -> str:
    """A project's name as a class: LUAD for TCGA-LUAD."""
    return re.sub(r"(?i)^TCGA-(?=[A-Z]{2,4}$)", "", label)

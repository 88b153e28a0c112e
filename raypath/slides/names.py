"""What a slide is called, and which files make it up."""

import configparser
from pathlib import Path, PurePath

# An extension comes before any that it ends with.
_EXTENSIONS = (
    *(".ome.tiff", ".ome.tif", ".ome.btf", ".tiff", ".tif", ".btf", ".qptiff"),
    *(".svs", ".svslide", ".ndpi", ".ndpis", ".vms", ".vmu", ".mrxs", ".scn", ".bif", ".czi", ".dcm", ".avs"),
)


def slide_name(path: str) -> str:
    """The file's name less one known extension. Other dots stay, since they often tell two slides apart."""
    name = PurePath(path).name
    extension = next((known for known in _EXTENSIONS if name.lower().endswith(known)), "")
    return name[: len(name) - len(extension)] or name


def companion_files(path: str) -> list[str]:
    """The other files that hold part of the slide, sorted. For DICOM that is every `.dcm` file beside it."""
    file = Path(path)
    match file.suffix.lower():
        case ".mrxs":
            parts = list(file.with_suffix("").glob("*"))
        case ".vms" | ".vmu" | ".ndpis":
            parts = files_named_in(file)
        case ".dcm":
            parts = list(file.parent.glob("*.[dD][cC][mM]"))
        case _:
            parts = []
    return sorted({str(part) for part in parts if part != file and part.is_file()})


def files_named_in(index: Path) -> list[Path]:
    """The files that one of Hamamatsu's index files lists, in its order."""
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read(index, encoding="utf-8-sig")
    except (configparser.Error, UnicodeDecodeError):
        return []  # Opening the slide reports the damage.
    return [index.parent / value for section in parser.values() for key, value in section.items() if _names_file(key)]


def _names_file(key: str) -> bool:
    return key.startswith(("image", "mapfile", "optimisationfile", "macroimage"))

"""Derives a slide's name from its path."""

from pathlib import PurePath

# An extension comes before any that it ends with.
_EXTENSIONS = (
    *(".ome.tiff", ".ome.tif", ".ome.btf", ".tiff", ".tif", ".btf", ".qptiff"),
    *(".svs", ".svslide", ".ndpi", ".ndpis", ".vms", ".vmu", ".mrxs", ".scn", ".bif", ".czi", ".dcm", ".avs"),
)


def slide_name(path: str) -> str:
    """Returns the file's name without its slide extension. Other dots stay, since they often tell two slides apart."""
    name = PurePath(path).name
    for extension in _EXTENSIONS:
        if name.lower().endswith(extension):
            return name[: -len(extension)] or name
    return name

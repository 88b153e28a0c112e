"""What a slide is called."""

from pathlib import PurePath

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

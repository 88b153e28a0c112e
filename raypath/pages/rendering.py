"""Renders HTML pages that are one file each and open offline. Every value given to a template is escaped."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


@cache
def _templates() -> Environment:
    loader = PackageLoader("raypath.pages")
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)


def render(template: str, **values: Any) -> bytes:
    """Fills in a template of `templates/`, and returns the page."""
    return _templates().get_template(template).render(values).encode()

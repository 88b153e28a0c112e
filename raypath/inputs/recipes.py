"""The recipe of each input kind, from a study or from a saved model."""

from typing import Any

from raypath.cytology.nuclei.regions import detector_key
from raypath.encoders.catalogue import image_encoder, text_encoder
from raypath.inputs.base import FileRecipe
from raypath.inputs.cells import CellsRecipe
from raypath.inputs.features.recipe import FeaturesRecipe
from raypath.inputs.image.recipe import ImageRecipe
from raypath.inputs.report.recipe import ReportRecipe
from raypath.inputs.scans.recipe import ScansRecipe
from raypath.inputs.slide.recipe import SlideRecipe
from raypath.inputs.table.recipe import TableRecipe
from raypath.reports.masking.mask import Rules, plan_masking
from raypath.reports.options import CLEANING_VERSION
from raypath.study.input_settings import (
    CellsInput,
    FeaturesInput,
    FileInput,
    ImageInput,
    ReportInput,
    ScansInput,
    SlideInput,
)

Recipe = FileRecipe | TableRecipe

_RECIPES: dict[str, type[Recipe]] = {
    "slide": SlideRecipe,
    "image": ImageRecipe,
    "report": ReportRecipe,
    "features": FeaturesRecipe,
    "scans": ScansRecipe,
    "cells": CellsRecipe,
    "table": TableRecipe,
}


def file_recipe(settings: FileInput, classes: tuple[str, ...], label: str = "") -> FileRecipe:
    """Pins what the settings leave open: the encoder's revision, the mask list and the detector's weights."""
    match settings:
        case SlideInput():
            return SlideRecipe(settings=settings, encoder=image_encoder(settings.encoder, settings.weights))
        case ImageInput():
            return ImageRecipe(settings=settings, encoder=image_encoder(settings.encoder, settings.weights))
        case ReportInput():
            terms, rules = plan_masking(label, classes, settings.mask_terms) if settings.mask else ((), Rules())
            encoder = text_encoder(settings.encoder, settings.weights)
            return ReportRecipe(
                settings=settings, encoder=encoder, terms=terms, masking=rules, cleaning=CLEANING_VERSION
            )
        case FeaturesInput():
            return FeaturesRecipe(settings=settings)
        case ScansInput():
            return ScansRecipe(settings=settings, detector_key=detector_key(settings.detector))
        case CellsInput():
            return CellsRecipe(settings=settings)


def saved_recipe(saved: dict[str, Any]) -> Recipe:
    """The recipe that a model was saved with."""
    return _RECIPES[saved["settings"]["kind"]].model_validate(saved)

"""From a model's settings to its class, imported only when it is used."""

from pkgutil import resolve_name

from raypath.models.base import Model, ModelSetup
from raypath.study import cell_settings, model_settings
from raypath.study.classical_settings import ClassicalChoice
from raypath.study.model_choice import ModelChoice

# Part of every fit's key: raise it when the same settings would fit a different model.
FITTING_VERSION = 5

_CLASSES = {
    model_settings.NetworkSettings: "raypath.models.network:Network",
    cell_settings.CellSettings: "raypath.models.cell_network:CellNetwork",
    cell_settings.MeanColourSettings: "raypath.models.mean_colour:MeanColour",
    model_settings.FinetunedSettings: "raypath.models.image_network:ImageNetwork",
    ClassicalChoice: "raypath.models.classical:Classical",
    model_settings.TfidfSettings: "raypath.models.tfidf:Tfidf",
    model_settings.StackSettings: "raypath.models.stack:Stack",
    model_settings.EnsembleSettings: "raypath.models.ensemble:Ensemble",
    model_settings.ControlSettings: "raypath.models.controls:Control",
}


def create_model(settings: ModelChoice, setup: ModelSetup) -> Model:
    """An unfitted model."""
    if isinstance(settings, model_settings.NetworkSettings) and settings.finetune_tiles:
        return resolve_name("raypath.models.finetuning:FinetunedNetwork")(settings, setup)
    return resolve_name(next(own for kind, own in _CLASSES.items() if isinstance(settings, kind)))(settings, setup)

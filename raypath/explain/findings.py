"""All that one model has to say of one patient. It is small, so the model can be let go before a page is drawn."""

from dataclasses import dataclass, field, replace

import numpy as np

from raypath.errors import reason_for
from raypath.explain import occlusion
from raypath.explain.attention import attention_of, leaves_of
from raypath.explain.occlusion import Effect, Passage
from raypath.models.cell.base import CellModel
from raypath.models.remembered import remembered
from raypath.models.saving.saved_model import Card, SavedModel
from raypath.study.cell_settings import CellChoice
from raypath.training.context import Context
from raypath.training.patients import Patient


@dataclass(frozen=True)
class Weighed:
    """One file's attention, with each instance's level-0 box if it has one, and the scene that it lies in."""

    weights: np.ndarray
    boxes: np.ndarray | None
    scenes: np.ndarray

    def in_scene(self, scene: int) -> "Weighed":
        rows = self.scenes == scene
        return Weighed(self.weights[rows], None if self.boxes is None else self.boxes[rows], self.scenes[rows])


@dataclass(frozen=True)
class Finding:
    """A model's answer and its grounds.

    Attributes:
        fold: The fold that tested the patient, if one did.
        probabilities: None if the patient has none of its inputs.
        inputs: Each input's effect. `passages` and `columns` hold those of an input's parts.
        attention: By input and bag key.
        cells: By input, probabilities (cells, classes).
        remarks: What is missing or approximate.
    """

    name: str
    card: Card
    fold: str | None = None
    probabilities: np.ndarray | None = None
    inputs: dict[str, Effect] = field(default_factory=dict)
    passages: dict[str, dict[Passage, Effect]] = field(default_factory=dict)
    columns: dict[str, dict[str, Effect]] = field(default_factory=dict)
    attention: dict[str, dict[str, Weighed]] = field(default_factory=dict)
    cells: dict[str, np.ndarray] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()

    @property
    def predicted(self) -> str:
        return "" if self.probabilities is None else self.card.classes[self.probabilities.argmax()]


def examine(known: Finding, model: SavedModel, patient: Patient) -> Finding:
    """Completes a finding. If its probabilities are known already, the patient's cells are not all scored again."""
    patient = occlusion.patient_for(model.card, patient)
    if not patient.bags:
        return known
    try:
        if known.probabilities is None:
            known = with_answer(known, model, patient, "cpu")
        return known if isinstance(model.card.settings, CellChoice) else _with_grounds(known, model, patient)
    except Exception as error:  # noqa: BLE001  One model must not cost the page, nor one page the others.
        return replace(known, remarks=(f"{known.name} could not be explained: {reason_for(error)}",))


def with_answer(known: Finding, model: SavedModel, patient: Patient, device: str) -> Finding:
    """Adds the probabilities, and those of any cells, for a patient who has some of the model's inputs."""
    scorers = [leaf for leaf in leaves_of(model) if isinstance(leaf, CellModel) and leaf.reads(patient)]
    tested = [(own, own.test([patient], Context(device=device))) for own in scorers]
    cells = {
        name: np.mean([found.cells["probabilities"] for own, found in tested if name in own.inputs], axis=0)
        for name in {name for own in scorers for name in own.inputs}
    }
    if scorers == model.members:
        probabilities = np.mean([own.calibrated([patient], found.probabilities) for own, found in tested], axis=0)
    else:
        probabilities = model.predict([patient], device)
    return replace(known, probabilities=probabilities[0], cells=cells)


def _with_grounds(known: Finding, model: SavedModel, patient: Patient) -> Finding:
    instances = {name: model.card.instance_of(name) for name in patient.bags}
    sampled = [name for name, instance in instances.items() if instance == "cell"]
    patient = remembered(patient, dict.fromkeys(sampled, occlusion.SAMPLED_CELLS))
    label = model.card.classes.index(known.predicted)
    passages, columns = {}, {}
    for name, instance in instances.items():
        if model.card.settings.reads_pixels:  # every part would cost a pass of an image network
            break
        if instance == "passage":
            by_sentence = all(leaf.settings.model == "tfidf" for leaf in leaves_of(model) if name in leaf.inputs)
            passages[name] = occlusion.passage_effects(model, patient, name, label, by_sentence=by_sentence)
        elif instance == "row":
            columns[name] = occlusion.column_effects(model, patient, name, label)
    attention = {
        name: {own.stored.key: Weighed(own.weights, own.bag.records.get("box"), own.bag.scenes) for own in attended}
        for name, attended in attention_of(model, patient).items()
    }
    sample = f"The inputs of {known.name} were weighed on at most about {occlusion.SAMPLED_CELLS} of the cells."
    return replace(
        known,
        inputs=occlusion.input_effects(model, patient, label),
        passages=passages,
        columns=columns,
        attention=attention,
        remarks=(sample,) * bool(sampled),
    )

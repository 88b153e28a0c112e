"""Checks that masked reports no longer state the label."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from raypath.evaluation.stated_labels import Leak, Leaks, find_leaks
from raypath.reports.masking import diagnoses
from raypath.reports.masking.mentions import diagnoses_in, stages_in
from raypath.study.input_settings import ReportInput

# Patterns and features that go with a diagnosis. They are suggested with its name, but are no reason to refuse.
_VARIANTS = diagnoses.TERMS - diagnoses.NAMES
_MAX_QUOTED_TERMS = 3


@dataclass(frozen=True)
class MaskingCheck:
    """How closely the diagnoses and the stages that are left in one input's reports follow the label."""

    settings: ReportInput
    diagnoses: Leaks
    stages: Leaks


def check_masking(settings: ReportInput, texts: Iterable[str], labels: Sequence[int]) -> MaskingCheck:
    """Measures how closely the diagnoses and stages that are left in each patient's masked text follow the label."""
    mentions = [(diagnoses_in(text), stages_in(text)) for text in texts]
    all_labels = np.array(labels, int)
    # Whether a report gives a stage at all is its hospital's habit, so only reports that do are compared.
    staged = [row for row, (_, stages) in enumerate(mentions) if stages]
    if 2 * len(staged) < len(mentions):
        staged = []
    return MaskingCheck(
        settings,
        find_leaks([named for named, _ in mentions], all_labels, _VARIANTS),
        find_leaks([mentions[row][1] for row in staged], all_labels[staged]),
    )


def masking_problems(checks: Mapping[str, MaskingCheck], classes: Sequence[str]) -> list[str]:
    """Returns why a study is refused, with the `mask_terms` that would mend it.

    The messages quote reports, so they must not go to MLflow.
    """
    problems = []
    for name, check in checks.items():
        evidence: list[str] = []
        suggested: list[str] = []
        for leaks, terms in ((check.diagnoses, check.diagnoses.telling), (check.stages, ("stage",))):
            if leaks.states_label and leaks.strongest:
                evidence.append(_evidence(leaks.strongest, classes))
                suggested += terms
        if evidence:
            key = "inputs." + re.sub(r"\.\d+$", "", name)  # a sweep numbers the forms of an input
            distinct_terms = list(dict.fromkeys([*check.settings.mask_terms, *suggested]))
            mask_terms = json.dumps(distinct_terms, ensure_ascii=False)
            problems.append(
                f"{key}: the reports in column '{check.settings.column}' still state the label after masking, so a "
                f"model would only read it: {'; '.join(evidence)}. Give that input `mask_terms: {mask_terms}`. If the "
                "model is meant to read it, give `mask: false`."
            )
    return list(dict.fromkeys(problems))


def _evidence(leak: Leak, classes: Sequence[str]) -> str:
    """Says which terms give a class away, and how often they are stated in that class and in the others."""
    quoted = " or ".join(f"'{term}'" for term in leak.terms[:_MAX_QUOTED_TERMS])
    if len(leak.terms) > _MAX_QUOTED_TERMS:
        quoted += " or the like"
    return (
        f"{quoted} is stated for {leak.share_in_class:.0%} of the patients of class '{classes[leak.label]}' and "
        f"{leak.share_elsewhere:.0%} of the others"
    )

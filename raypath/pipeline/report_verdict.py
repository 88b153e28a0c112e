"""Whether fusion helps, in one sentence. The metric and the model that it quotes are fixed before any score is seen."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from raypath.explain.report_words import p_value, points, series
from raypath.pipeline.results import Comparison
from raypath.study.lineup import Contender

METRIC = "accuracy"
_LEVEL = 0.05

Tone = Literal["good", "bad", "unclear"]
_ANSWERS = {"good": "Fusion helps", "bad": "Fusion does harm", "unclear": "There is no clear sign that fusion helps"}


@dataclass(frozen=True)
class Verdict:
    """A sentence in two parts, and what must be said beside it."""

    tone: Tone
    answer: str
    evidence: str
    caveats: Sequence[str] = ()


def tone_of(found: Comparison) -> Tone:
    """A difference is clear only if its interval and its corrected test agree."""
    if found.p < _LEVEL and (found.low > 0 or found.high < 0):
        return "good" if found.difference > 0 else "bad"
    return "unclear"


def fusion_verdict(
    lineup: Sequence[Contender], comparisons: Sequence[Comparison], accuracies: Mapping[str, float], unit: str
) -> Verdict:
    """Fusion helps a model that clearly beats every one of its single-input forms.

    `accuracies` has the models that were fitted, and `unit` says whether they scored patients or cells.
    """
    fused = [own for own in lineup if own.role == "asked" and own.settings.single_forms()]
    gains = {
        own.name: sorted(found, key=lambda gain: gain.difference)
        for own in fused
        if (found := [c for c in comparisons if (c.question, c.metric, c.model) == ("fusion", METRIC, own.name)])
    }
    if not gains:
        return Verdict("unclear", "This study cannot say whether fusion helps", _why_not(fused, accuracies))
    unfitted = {own.name: [single for single in own.singles if single not in accuracies] for own in fused}
    tones = {name: _tone(own, is_whole=not unfitted[name]) for name, own in gains.items()}

    name, own = next(iter(gains.items()))
    deciding = next((gain for gain in own if tone_of(gain) == tones[name]), own[0])
    which = "its best" if deciding is own[0] and not unfitted[name] else "a"
    difference, low, high = map(points, (deciding.difference, deciding.low, deciding.high))
    evidence = (
        f"{name}{', the first listed,' * (len(gains) > 1)} is right for {accuracies[name]:.1%} of test {unit} "
        f"against {accuracies[deciding.against]:.1%} for {which} single-input form ({deciding.against}), "
        f"a difference of {difference} points (95% interval {low} to {high})."
    )
    caveats = [f"{deciding.note}."] * bool(deciding.note)
    if tone_of(deciding) == "unclear":
        caveats.insert(0, _doubt(deciding))
    if failed := [model for own in fused for model in (own.name, *own.singles) if model not in accuracies]:
        caveats.append(f"The comparison is incomplete without {series(dict.fromkeys(failed))}.")
    return Verdict(*_answer(list(tones.values())), evidence, caveats)


def _tone(gains: Sequence[Comparison], *, is_whole: bool) -> Tone:
    tones = set(map(tone_of, gains))
    return "bad" if "bad" in tones else "good" if tones == {"good"} and is_whole else "unclear"


def _answer(tones: Sequence[Tone]) -> tuple[Tone, str]:
    counts = Counter(tones)
    if len(counts) == 1:
        scope = f" in {'any' if tones[0] == 'unclear' else 'each'} of the {len(tones)} fused models"
        return tones[0], _ANSWERS[tones[0]] + scope * (len(tones) > 1)
    verbs: dict[Tone, str] = {"good": "helps", "bad": "does harm", "unclear": "shows no clear gain"}
    parts = series(f"{verb} in {counts[tone]}" for tone, verb in verbs.items() if counts[tone])
    return "unclear", f"Fusion {parts} of the {len(tones)} fused models"


def _doubt(found: Comparison) -> str:
    if found.p < _LEVEL:
        return (
            f"The test finds a difference (p is {p_value(found.p)}), but the interval, which allows for how few "
            "patients there are, includes zero."
        )
    if found.low <= 0 <= found.high:
        return "The interval includes zero, so a gain is neither shown nor ruled out."
    return (
        "The interval leaves out zero, but the test does not confirm the difference once it is corrected for the "
        f"number of comparisons (p is {p_value(found.p)})."
    )


def _why_not(fused: Sequence[Contender], accuracies: Mapping[str, float]) -> str:
    if not fused:
        return "none of its models combines several inputs or modalities."
    if not any(own.singles for own in fused):
        return "no single-input form was fitted to compare with. Set controls: true."
    failed = [own.name for own in fused if own.name not in accuracies] or [s for own in fused for s in own.singles]
    return f"{series(failed)} could not be fitted."

"""Whether fusion helps, in one sentence. Its metric and its model are fixed before any score is seen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from raypath.explain.report_words import decimal, interval, metric_in_text, p_value, series
from raypath.pipeline.comparing import Comparison, Tone, tone_of
from raypath.study.lineup import Contender

Shortcut = Literal["hospital", "presence"]

_ANSWERS = {"good": "Fusion helps", "bad": "Fusion does harm", "unclear": "There is no clear sign that fusion helps"}
_SHORTCUTS = {"hospital": "the hospital", "presence": "who has which inputs"}
_WITHOUT_SHORTCUT = {"hospital": "on unseen hospitals", "presence": "among patients who have every input"}
_OF_OTHER_MODELS = {
    "good": "clearly better than every single-input model",
    "bad": "clearly worse than a single-input model",
    "unclear": "not clearly better than every single-input model",
}


@dataclass(frozen=True)
class Verdict:
    """A sentence in two parts, and what must be said beside it. It names no patient, hospital or file.

    Attributes:
        tone: `good` only if fusion clearly helps and no shortcut could explain the gain.
        checks: The scores without each shortcut.
    """

    tone: Tone
    answer: str
    evidence: str
    checks: Sequence[str] = ()
    caveats: Sequence[str] = ()

    def __str__(self) -> str:
        return " ".join([f"{self.answer}: {self.evidence}", *self.checks, *self.caveats])


@dataclass(frozen=True)
class Scoreboard:
    """The models of a comparison, by one metric.

    Attributes:
        scores: Of the models that were fitted.
        comparisons: Any; only those about fusion, in this metric, are read.
    """

    lineup: Sequence[Contender]
    metric: str
    scores: Mapping[str, float]
    comparisons: Sequence[Comparison] = ()

    def gains(self, model: Contender) -> list[Comparison]:
        """A fused model against each of its rivals, the best rival first."""
        wanted = ("fusion", self.metric, model.name)
        found = [gain for gain in self.comparisons if (gain.question, gain.metric, gain.model) == wanted]
        return sorted(found, key=lambda gain: gain.difference)

    def unfitted(self, model: Contender) -> list[str]:
        """Those of a fused model and its rivals that have no score."""
        return [name for name in (model.name, *model.rivals(self.lineup)) if name not in self.scores]

    def tone(self, model: Contender) -> Tone:
        """Fusion helps a model that clearly beats every rival, and does harm to one that clearly loses to any."""
        tones = {tone_of(gain) for gain in self.gains(model)}
        if "bad" in tones:
            return "bad"
        return "good" if tones == {"good"} and not self.unfitted(model) else "unclear"

    def deciding(self, model: Contender) -> Comparison:
        """The comparison that gives a fused model its tone."""
        gains, tone = self.gains(model), self.tone(model)
        return next((gain for gain in gains if tone_of(gain) == tone), gains[0])

    def score_in_words(self, name: str) -> str:
        """Such as `stack has an AUC of 0.912`."""
        return f"{name} has {metric_in_text(self.metric, with_article=True)} of {decimal(self.scores[name])}"

    def gain_in_words(self, model: Contender) -> str:
        """A fused model's score beside that of the rival that decides its tone."""
        gain = self.deciding(model)
        is_best = gain is self.gains(model)[0] and not self.unfitted(model)
        return (
            f"{self.score_in_words(model.name)} against {decimal(self.scores[gain.against])} for "
            f"{'the best' if is_best else 'a'} single-input model ({gain.against}), a difference of "
            f"{decimal(gain.difference, signed=True)} (95% interval {interval(gain.low, gain.high, signed=True)})."
        )


@dataclass(frozen=True)
class Check:
    """A test that a shortcut cannot pass.

    Attributes:
        text: Its outcome.
        confirms: Whether fusion clearly helped in it.
        refutes: Whether the same model's gain was clearly smaller in it.
    """

    text: str
    confirms: bool = False
    refutes: bool = False


@dataclass(frozen=True)
class Design:
    """What else is known of a study that bears on its verdict.

    Attributes:
        scope: Whom the scores are about, if not simply the test patients, such as `on unseen hospitals`.
        shortcuts: Those that predict the label alone, each with its control's AUC.
        checks: The tests that take a shortcut away.
    """

    repeats: int = 1
    scope: str = ""
    shortcuts: Mapping[Shortcut, float] = field(default_factory=dict)
    checks: Mapping[Shortcut, Check] = field(default_factory=dict)


def judged_models(board: Scoreboard) -> list[Contender]:
    """The fused models that can be judged, in the study's order. The verdict is about the first."""
    return [model for model in board.lineup if model.is_fused and model.singles and board.gains(model)]


def fusion_verdict(board: Scoreboard, design: Design) -> Verdict:
    """Judges the first fused model, and says briefly how the others did."""
    checks = [
        f"{_SHORTCUTS[shortcut].capitalize()} alone gives an AUC of {decimal(auc)}."
        for shortcut, auc in design.shortcuts.items()
    ]
    checks += [check.text for check in design.checks.values()]
    if not (judged := judged_models(board)):
        return Verdict("unclear", "This study cannot say whether fusion helps", _why_not(board), checks)
    first, *others = judged
    tone, answer = _answer(board.tone(first), design)
    evidence = board.gain_in_words(first)
    if design.scope:
        evidence = f"{design.scope}, {evidence}"

    deciding, caveats = board.deciding(first), []
    if tone_of(deciding) == "unclear":
        caveats.append(_doubt(deciding))
    if deciding.note:
        caveats.append(f"{deciding.note}.")
    if failed := [name for model in board.lineup if model.is_fused for name in board.unfitted(model)]:
        caveats.append(f"The comparison is incomplete without {series(dict.fromkeys(failed))}.")
    for other_tone, words in _OF_OTHER_MODELS.items():
        if names := [model.name for model in others if board.tone(model) == other_tone]:
            caveats.append(f"{series(names)} {'is' if len(names) == 1 else 'are'} {words}.")
    caveats.append(_luck(design.repeats))
    return Verdict(tone, answer, evidence, checks, caveats)


def _answer(tone: Tone, design: Design) -> tuple[Tone, str]:
    """The answer, with what the shortcuts do to it."""
    if not design.shortcuts:
        refuted = [name for name, check in design.checks.items() if check.refutes and not check.confirms]
        if tone == "good" and refuted:
            return "unclear", f"The gain from fusion does not hold {_WITHOUT_SHORTCUT[refuted[0]]}"
        return tone, _ANSWERS[tone]
    if tone != "good":
        return tone, f"{_ANSWERS[tone]}, and any score may rest partly on {_alone_predicting(list(design.shortcuts))}"
    unchecked = [name for name in design.shortcuts if not design.checks.get(name, Check("")).confirms]
    if unchecked:
        return (
            "unclear",
            f"The gain from fusion may not be real, since it could come from {_alone_predicting(unchecked)}",
        )
    where = series(_WITHOUT_SHORTCUT[name] for name in design.shortcuts)
    return "good", f"Fusion helps, also {where}, so not only through {_alone_predicting(list(design.shortcuts))}"


def _alone_predicting(shortcuts: Sequence[Shortcut]) -> str:
    which = "which alone predicts" if len(shortcuts) == 1 else "each of which alone predicts"
    return f"{series(_SHORTCUTS[name] for name in shortcuts)}, {which} the label"


def _luck(repeats: int) -> str:
    if repeats > 1:
        return f"Scores are means of {repeats} repeats, and their intervals include the luck of splitting and training."
    return (
        "With one repeat, this study cannot tell how much of the difference is the luck of this split and of training. "
        "Set repeats: 3 or more to count that in."
    )


def _doubt(gain: Comparison) -> str:
    if not gain.is_defined:
        return "The metric is undefined for these test patients."
    if gain.is_significant:
        return (
            f"The test finds a difference (p is {p_value(gain.p)}), but the interval, which allows for how few "
            "patients there are, includes zero."
        )
    if gain.low <= 0 <= gain.high:
        return "The interval includes zero, so a gain is neither shown nor ruled out."
    return (
        "The interval leaves out zero, but the test does not confirm the difference once it is corrected for the "
        f"number of comparisons (p is {p_value(gain.p)})."
    )


def _why_not(board: Scoreboard) -> str:
    fused = [model for model in board.lineup if model.is_fused]
    if not fused:
        return "none of its models combines several inputs or modalities."
    if not any(model.singles for model in fused):
        return "no single-input form was fitted to compare with. Set controls: true."
    failed = [model.name for model in fused if model.name not in board.scores]
    failed = failed or [name for model in fused for name in board.unfitted(model)]
    return f"{series(dict.fromkeys(failed))} could not be fitted."

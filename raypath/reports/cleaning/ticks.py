"""Turns tick boxes into text: each question with the options that are ticked, and without the others."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from raypath.reports.document import TICKED, UNTICKED
from raypath.reports.rows import Row, lone_row

BOX = re.compile(f"[{TICKED}{UNTICKED}]")

_MARK = "[xX×✓✔√✗✘]"
# The private characters are Wingdings, as Word exports it.
_TICKED = re.compile(rf"[☑✅⊠⌧▣◉⦿🗹🗷\uf078\uf0fd\uf0fe]\ufe0f?|[\[【] {{0,2}}{_MARK} {{0,2}}[\]】]|{UNTICKED} ?[✓✔√✗✘]")
_UNTICKED = re.compile(r"[□❏❐❑❒◻▢⬜\uf06f\uf071\uf0a8]\ufe0f?")
_EMPTY_BRACKETS = re.compile(r"[\[【][ _]{0,3}[\]】]")
_TICKED_BLANK = re.compile(
    rf"(?<![^\s:|])(?:_{{1,4}} ?{_MARK} ?_{{1,4}}|_{{1,4}}{_MARK}(?!\S)|{_MARK}_{{1,4}}(?![_\d]))"
)
_BLANK = re.compile(r"(?<![^\s:|])_{2,6}(?!_)")
_LEADING_BLANK = re.compile(r"(?:^|(?<=[\t|])|(?<=  )|(?<=^[+*] )|(?<=\| ))_{2,6}(?![_\d])|(?<= )_{3,6}(?=[A-Z])")
_BLANK_BEFORE_OPTION = re.compile(r"\s*_{2,6} ?(?:[A-Z]|[ypc]{1,2}[TNM]|$)")
_TICKED_PARENTHESES = re.compile(rf"(?<![^\s:|])\( ?{_MARK} ?\)")
_STARRED_PARENTHESES = re.compile(r"(?<![^\s:|])\([*•]\)")
_EMPTY_PARENTHESES = re.compile(r"(?<![^\s:|])\( {0,3}\)")
_BARE_TICK = re.compile(r"(?<!\S)[✓✔]\ufe0f?(?!\S)|^\s*[✓✔]")
_LEADING_X = re.compile(r"^\s*[xX√](?= +[^\W\d]|$)")

_RULED_GAP = re.compile(r"\s*[\t|│]\s*|\s{2,}")
_BULLET = re.compile(r"^[-+*•\s]+")
_OPTION_END = re.compile(r"\t|;|(?<=\w{3})\.(?= [A-Z])")
_FIRST_PHRASE = re.compile(r"\S+(?: [^\sA-Z]\S*){0,6}")
_NEXT_QUESTION = re.compile(r"(?<=\S) (?=(?:[A-Z]\S*)(?: [^\sA-Z]\S*){0,8}[:?]$)")
_MAX_OPTION_CHARS = 160
_MAX_QUESTION_WORDS = 16
_MIN_WRAPPED_WORDS = 6


def with_plain_boxes(lines: Sequence[str]) -> list[str]:
    """Writes every spelling of a box as one of two signs.

    Blanks, parentheses, circles and solid squares have other uses. They count only in a report that has both their
    ticked and their empty form, or a list of them.
    """
    whole = "\n".join(lines)
    has_blanks = bool(_TICKED_BLANK.search(whole)) or any(map(_are_blanks_in_a_list, pairwise(lines)))
    has_ticked_parentheses = _TICKED_PARENTHESES.search(whole) or _STARRED_PARENTHESES.search(whole)
    has_parentheses = bool(has_ticked_parentheses and re.search(r"(?<!\S)\( {1,3}\)(?!\S)", whole))
    has_circles = "●" in whole or "◉" in whole or "⦿" in whole
    has_squares = UNTICKED in whole or bool(_UNTICKED.search(whole))
    plain = []
    for line in lines:
        line = _TICKED.sub(TICKED, _UNTICKED.sub(UNTICKED, line))
        if not _is_blanked_word(line):
            line = _EMPTY_BRACKETS.sub(UNTICKED, line)
        if has_blanks:
            line, ticks = _TICKED_BLANK.subn(TICKED, line)
            line = (_BLANK if ticks or _BLANK_BEFORE_OPTION.match(line) else _LEADING_BLANK).sub(UNTICKED, line)
        if has_parentheses:
            line = _STARRED_PARENTHESES.sub(TICKED, line)
        if has_parentheses or _TICKED_PARENTHESES.match(line.lstrip()):
            line = _EMPTY_PARENTHESES.sub(UNTICKED, _TICKED_PARENTHESES.sub(TICKED, line))
        if has_squares:
            line = re.sub(r"(?<![^\s:|])[■◼⬛](?![■◼⬛])", TICKED, line)
        plain.append(_BARE_TICK.sub(TICKED, line))
    if has_circles:
        plain = _beside(plain, lambda line: bool(re.search("[○◯]", line)), "●")
        plain = _beside(plain, lambda line: TICKED in line, "[○◯]", UNTICKED)
    return _beside(plain, lambda line: line.lstrip().startswith(UNTICKED), _LEADING_X.pattern)


def _are_blanks_in_a_list(neighbours: tuple[str, str]) -> bool:
    """Whether two neighbouring lines are options that start with a blank, or with a blank and an "X"."""
    blanks = sum(bool(_BLANK_BEFORE_OPTION.match(line)) for line in neighbours)
    return blanks == 2 or (blanks == 1 and any(map(_LEADING_X.match, neighbours)))


def _is_blanked_word(line: str) -> bool:
    """Whether a line's one pair of empty brackets lies within a sentence, where it is usually a deleted name."""
    brackets = list(_EMPTY_BRACKETS.finditer(line))
    if len(brackets) != 1 or BOX.search(line):
        return False
    before, after = line[: brackets[0].start()], line[brackets[0].end() :]
    return bool(re.search(r"\w ?$", before[-2:]) and re.match(r" ?[a-z.,]", after))


def _beside(lines: list[str], is_option: Callable[[str], bool], pattern: str, sign: str = TICKED) -> list[str]:
    """Writes a pattern as a box in the runs of lines that have it and that hold or touch another option."""
    lines = list(lines)
    for order in (range(len(lines)), reversed(range(len(lines)))):
        follows_option = False
        for index in order:
            if not lines[index].strip():
                continue
            holds_option = is_option(lines[index])
            changes = 0
            if follows_option or holds_option:
                lines[index], changes = re.subn(pattern, sign, lines[index])
            follows_option = holds_option or changes > 0
    return lines


@dataclass
class _Option:
    text: str
    is_ticked: bool


@dataclass
class _Question:
    text: str
    options: list[_Option] = field(default_factory=list)

    def answered(self, removed: Counter[str]) -> str:
        """Returns the question with its ticked options, or nothing if it was left unanswered."""
        ticked = [option.text for option in self.options if option.is_ticked and option.text]
        removed["form"] += sum(not option.is_ticked for option in self.options)
        if not ticked and self._is_unanswered():
            return ""  # "Necrosis" alone would read as a finding
        if not ticked or not self.text:
            return self.text or ", ".join(ticked)
        label = self.text if self.text.endswith(("?", ".")) else f"{self.text.rstrip(': ')}:"
        return f"{label} {', '.join(ticked)}"

    def _is_unanswered(self) -> bool:
        if not self.options or any(option.is_ticked for option in self.options):
            return False
        is_question = len(self.options) > 1 or self.text.endswith((":", "?"))
        return is_question and _may_ask(self.text.rstrip(":?")) and ". " not in self.text


def ticked_in(text: str, removed: Counter[str]) -> str:
    """One cell's text, without its unticked options."""
    return " ".join(filter(None, (question.answered(removed) for question in _questions_in(text))))


def with_ticks_as_text(rows: Sequence[Row], removed: Counter[str]) -> Iterator[Row]:
    """Replaces each question and its boxes with one line, such as "Necrosis: Present"."""
    parts: list[Row | _Question] = []
    last_boxed = Row("")
    for row in rows:
        if BOX.search(row.text) and not any(map(str.isalnum, row.text)) and "+" not in row.text:
            removed["form"] += 1  # boxes without labels
        elif BOX.search(row.text):
            first, *others = _questions_in(row.text)
            if first.text:
                parts.append(first)
            else:
                _question_above(parts).options += first.options
            parts += others
            last_boxed = row
        elif parts and isinstance(parts[-1], _Question) and _continues(parts[-1], last_boxed, row):
            parts[-1].options[-1].text += f" {row.text.strip()}"
        else:
            parts.append(row)
    for part in parts:
        if isinstance(part, Row):
            yield part
        else:
            yield from lone_row(part.answered(removed))


def _question_above(parts: list[Row | _Question]) -> _Question:
    """Makes the last part the question of options that have none in their own row, and returns it."""
    while parts and isinstance(parts[-1], Row) and not any(map(str.isalnum, parts[-1].text)):
        parts.pop()
    if parts and isinstance(parts[-1], _Question):
        return parts[-1]
    question = _Question("")
    if parts and isinstance(parts[-1], Row) and _may_ask(parts[-1].text.strip()):
        question.text = _BULLET.sub("", " ".join(parts[-1].text.split()))
        parts.pop()
    parts.append(question)
    return question


def _may_ask(text: str) -> bool:
    """Whether a text could be the question or heading above a list of options."""
    if text.endswith((":", "?")):
        return True
    return len(text.split()) <= _MAX_QUESTION_WORDS and not text.endswith(".") and ":" not in text


def _continues(question: _Question, boxed: Row, row: Row) -> bool:
    """Whether a row without a box is the rest of the last option, which was too long for its own."""
    text = row.text.strip()
    if not (question.options and len(row.cells) == 1 and boxed.cells) or text.endswith((":", "?")):
        return False
    starts_small = text[0].islower() or text[0] == "("
    is_indented = row.cells[0].left > boxed.cells[0].left + 0.01
    option = question.options[-1].text
    is_long = len(option.split()) >= _MIN_WRAPPED_WORDS and not option.endswith(".")
    return sum([starts_small, is_indented, is_long]) >= 2


def _questions_in(row: str) -> list[_Question]:
    """Parses a row with boxes. The first question has no text if the row starts with an option."""
    row = _RULED_GAP.sub("\t", _BULLET.sub("", row)).strip()
    signs = BOX.findall(row)
    texts = [text.strip() for text in BOX.split(row)]
    if texts[0] and not texts[-1].strip(".") and signs:
        return _with_boxes_behind(texts[:-1], signs)
    questions = [_Question(texts[0].replace("\t", " "))]
    for position, (sign, text) in enumerate(zip(signs, texts[1:], strict=True), 1):
        option, rest = _option_and_rest(text, is_last=position == len(signs), is_ticked=sign == TICKED)
        questions[-1].options.append(_Option(option.strip(" ,;/"), sign == TICKED))
        if rest:
            questions.append(_Question(rest.replace("\t", " ")))
    return questions


def _with_boxes_behind(texts: list[str], signs: list[str]) -> list[_Question]:
    """Parses "Necrosis: present ☒ absent ☐"."""
    questions = [_Question("")]
    for text, sign in zip(texts, signs, strict=True):
        asked = re.fullmatch(r"(.*[:?\t])\s*([^:?\t]+):?", text)
        if asked:
            questions.append(_Question(" ".join(asked[1].split())))
        questions[-1].options.append(_Option((asked[2] if asked else text).strip(" ,;/:"), sign == TICKED))
    return questions if questions[0].options else questions[1:]


def _option_and_rest(text: str, *, is_last: bool, is_ticked: bool) -> tuple[str, str]:
    """Splits what follows a box into its option, and the next question or other text in the same row."""
    end = _OPTION_END.search(text)
    is_field = is_last and end is not None and text[: end.start()].endswith(":")  # "Other (specify):  its value"
    if end and end.start() <= _MAX_OPTION_CHARS and not is_field:
        if len(text) > _MAX_OPTION_CHARS and not is_ticked and (phrase := _FIRST_PHRASE.match(text[: end.start()])):
            return phrase[0], text[phrase.end() :].lstrip("\t;. ")  # a whole report may stand in one row
        return text[: end.start()], text[end.end() :].strip()
    if not is_last and not text.endswith("):") and (question := _NEXT_QUESTION.search(text[-_MAX_OPTION_CHARS:])):
        start = max(0, len(text) - _MAX_OPTION_CHARS) + question.start()
        if start <= _MAX_OPTION_CHARS:
            return text[:start], text[start:].strip()
    if len(text) > _MAX_OPTION_CHARS and (phrase := _FIRST_PHRASE.match(text)):
        return phrase[0], text[phrase.end() :].strip()
    return text.replace("\t", " "), ""

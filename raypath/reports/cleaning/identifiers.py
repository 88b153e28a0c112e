"""Patterns for what names a person, a place, a time or a case.

Each repeat is bounded, or starts only at a word's edge, so that matching takes linear time.
"""

import re

_NOT_A_NAME = r"""(?i: the|an|in|on|at|to|is|no|not|and|this|there|was|by|final|gross|frozen|clinical|microscopic
    | diagnosis|specimen|pathology|surgical|history|left|right|tumou?r|negative|positive|benign|invasive|renal|lymph
    | received|sections?|cell|male|female|[a-z]{4,20}oma )\b"""
_DEGREE = r"(?: M\.?[ ]?D | Ph\.?[ ]?D | D\.O | MBBS | FRCPath ) \b\.?"
# Capitalised, and no label of the next field.
_NAME_WORD = rf"""(?!{_NOT_A_NAME} | {_DEGREE})
    [A-ZÀ-Þ] (?: \. | [^\W\d]{{0,25}} (?:['’-][^\W\d]{{1,25}}){{0,2}} \b (?![ ]?[:#]) )"""
_NAME = rf"{_NAME_WORD} (?: ,?[ ]{{1,2}} (?:(?:van|von|de|der|la)[ ]){{0,2}} {_NAME_WORD} ){{0,3}}"
_TITLE = r"(?<!-) (?: Drs? | DR(?=[.:]) | Prof | Mrs? | Ms ) \b\.?"
_PERSON_LABEL = r"""(?i:
    (?:patient(?:'s)?|pt\.?|first|last|family)[ ]name | (?<![a-z][ ])(?:name|patient) | surname
    | (?:(?:ref\.|referring|attending|ordering|submitting|requesting|resident|staff)[ ])?
      (?:physician|pathologist|surgeon|provider|doctor|clinician)(?:\(s\))?
    | attending | resident | nurse | (?:additional[ ])?cop(?:y|ies)[ ]to )"""
_SIGNED_BY = r"""(?i: (?:(?:report[ ])?electronically[ ])? (?:signed(?:[ ]out)?|dictated|transcribed)[ ]by
    | (?:requested|verified|interpreted|reported|reviewed)[ ]by(?=[ ]?:) )"""
_MONTH = r"""(?i: jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?
    | oct(?:ober)?|nov(?:ember)?|dec(?:ember)? ) \b\.?"""
_DAY = r"(?:[12]\d|3[01]|0?[1-9])"
_YEAR = r"(?:19|20)\d\d"
_NO_UNIT = r"(?![\d%]|\.\d|[ ]?(?i:[cem]m|x|g|grams|cells|copies)\b|/[a-zµμ])"
_DATE = rf"""(?: (?<![\d.])(?<!\d[/-])(?<!(?i:evel)[ ])(?<!(?i:vels|ions|tion|odes|ides|ocks)[ ])
      (?: {_DAY}/{_DAY}/(?:{_YEAR}|\d\d) | {_DAY}[.-]{_DAY}[.-]{_YEAR} | \d\d-\d\d-\d\d
        | {_YEAR}[/.-]{_DAY}[/.-]{_DAY} | (?:0?[1-9]|1[0-2])/{_YEAR} ) {_NO_UNIT}
    | (?:{_DAY}(?:st|nd|rd|th)?[ -])? {_MONTH} (?:[ ]{_DAY}(?:st|nd|rd|th)?)? ,?[ -]{_YEAR}\b
    | {_DAY}-{_MONTH}-\d\d\b )"""
_NUMBER_LABEL = r"""(?i:
    (?: mrn|ssn|dob|d\.o\.b\.|(?:job|order)[ ]?id|birth[ ]?date|(?:tele)?phone|tel\.?|fax
      | date(?:[ ]of)?[ ](?:birth|report|receipt|procedure|service|surgery|collected|received|reported|signed)
      | (?:admit|procedure|report|collection)[ ]date | (?<![a-z][ ])date | accession(?:ed)? ) [ ]?[:#]{1,2}
    | (?:accession|account|acct\.?|case|patient|hospital|nhs|mrn?|medical[ ]record|med\.?[ ]rec\.?|encounter)
      [ ]?(?: (?:number|no\.?|id)[ ]?: | \#:? ) )"""

# These come on a sticker, which OCR often runs into the word beside it.
_STICKER = r"""UUID [ ]?:?[ ]? (?: [0-9A-FOIl]{6,9} (?:(?:[ ]?-){1,2}[ ]?[0-9A-Z]{2,13} | \.[0-9A-F]{4}){0,5} )?
    | T?CGA [ ]{0,2}[-–—·][ ]{0,2} \w\w [ ]{0,2}[-–—·]{1,2}[ ]{0,2} \w(?:[ ]?[A-Z\d]){3}
      (?: [ ]?-{1,2}\w\d[A-Z] (?:[ ]?-[ ]?(?:PR|[A-Z\d]{2,4}\b)){0,3} | -\d\d\b )?"""
_PATTERNS = (
    r"(?i: [0-9A-F]{8} (?:-[0-9A-F]{4}){3} -[0-9A-F]{12} )",
    rf"{_NUMBER_LABEL} (?: [ \t]{{0,9}} (?: {_DATE} | \(?[A-Z]{{0,4}}-?\d[\w/-]{{2,24}}(?:\)?[ ]\d{{3}}[\d-]*)* ) )?",
    r"(?i: (?:mrn|ssn|accession)[ ][A-Z]{0,4}\d[\d-]{3,20} )",
    rf"(?: {_PERSON_LABEL}[ ]?: | {_SIGNED_BY}\b:? ) (?:[ \t]{{0,9}} (?:{_TITLE}[ ]?)? {_NAME} (?:,?[ ]{_DEGREE})? )?",
    rf"{_TITLE} (?: [ ]? {_NAME} (?:,?[ ]{_DEGREE})? )?",
    rf"{_NAME_WORD} (?:,?[ ]{_NAME_WORD}){{1,2}} ,?[ ]{_DEGREE}",
    r"(?i:(?:patient[ ])?address)[ ]?: (?: [^:\t]{0,60}? \d{5}\b | [ ]?\d[^:\t]{0,60}$ )?",
    _DATE,
    r"\d\d?:\d\d (?: (?::\d\d)?[ ]?(?i:[ap]\.?m)\b | :\d\d\b )",
    r"(?:\+?1[ -])? (?: \(?\d{3}\)[ ]? | \d{3}[.-] ) \d{3}[.-]\d{4}\b | \+\d{1,3}(?:[ -]\d{2,4}){3,4}\b",
    r"\d{3}-\d\d-\d{4}\b",
    r"[A-Z]{1,3}-?\d{2,4}[-:]\d{4,8}\b",  # an accession number
    rf"(?<![.,_])(?<!c\.)[A-Z]{{0,3}}\d{{7,20}}\b{_NO_UNIT}",
    r"[\w.+-]{1,40}@[\w-]{1,40}(?:\.[a-z]{2,20}){1,4} | (?:https?://|www\.)\S{1,200}",
)
IDENTIFIER = re.compile(rf"{_STICKER} | (?<!\w)(?=[\w(+])(?: {' | '.join(_PATTERNS)} )", re.VERBOSE)

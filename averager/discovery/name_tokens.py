"""Splits a checkpoint's name into its numbers, its date, and the text between them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from averager.formats.words import STEP

type Timestamp = tuple[int, ...]  # century, year, month, day, and perhaps the time

_MONTH, _DAY, _YEAR = r"(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])", r"20[1-9]\d"
_TIME = r"(?:[-_+t .]{1,2}[0-2]\d[-_:.h]?[0-5]\d(?:[-_:.m]?[0-5]\d)?(?!\d))?"
# These patterns are slow to compile, so they are compiled on first use.
_DATE = (
    rf"(?ia)(?<!\d)(?<!\d\.)(?:{_YEAR}(?P<joint>[-_.]?){_MONTH}(?P=joint){_DAY}(?:[0-2]\d(?:[0-5]\d){{1,2}})?"
    rf"|(?P<year_last>{_DAY}(?P<mark>[-_.]?){_DAY}(?P=mark){_YEAR})){_TIME}(?!\d)"
)
_TOKEN = (
    # A partial date, a UUID or a hash. Few hashes are one run of letters and one of digits, as ba1000 is.
    r"(?ia)(?<![a-z\d])(?P<noise>(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[-_]?\d\d(?:[-_:]\d\d)*"
    r"|[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}"
    r"|(?!(?:e|ba|acc)\d+(?:b\d+)?(?![a-z\d]))(?=[a-f]*\d)(?=\d*[a-f])[\da-f]{6,})(?![a-z\d])"
    # Digits that belong to a metric's name.
    r"|(?<![a-z])(?:top[15]|f1|acc@?[15]|r2|map50|rouge[12]|bleu4)(?=[=_-]-?\d|[_-][a-z])|[a-z]+@?\d+(?==)"
    r"|(?P<number>(?<!\d\.)\d+\.\d+(?:e[-+]?\d{1,2})?(?!\.?\d)|\d+e-\d{1,2}(?!\.?\d)|(?<!\d)0p\d+"
    r"|(?:(?<=loss)|(?<=loss.)|(?<=acc)|(?<=acc.))0_\d+"
    r"|(?:(?<![a-z])|(?<=step)|(?<=iter))\d+e\+?\d{1,2}(?![a-z\d])"
    r"|(?<=[=_-])(?:nan|inf)(?![a-z])|\d{1,3}(?:,\d{3})+(?!\d)|\d{1,20})(?P<unit>[kmbt](?![a-z\d]))?"
)
_GROUPED_STEP = rf"(?i)((?:{'|'.join(STEP)})[-_=]?)(\d{{1,3}}(?:_\d{{3}})+)(?![.]?\d)"
_UNITS = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


class NumberToken(NamedTuple):
    before: str  # the text since the previous number
    value: float  # an int if it may be a counter
    after: str


class TokenizedName(NamedTuple):
    numbers: list[NumberToken]
    text: str  # with # for each number, and ~ for each date or hash
    timestamps: tuple[Timestamp, ...]  # two if the date may have either the day or the month first


def tokenize_names(names: Sequence[str]) -> list[TokenizedName]:
    """step_1_250 is one number if another name, such as step_1_000, shows that digits are grouped."""
    grouped = filter(None, (re.search(_GROUPED_STEP, name) for name in names if "00" in name))
    if any(match[2].endswith("00") for match in grouped):
        names = [re.sub(_GROUPED_STEP, lambda m: m[1] + m[2].replace("_", ""), name) for name in names]
    return list(map(_tokenize_name, names))


def _tokenize_name(name: str) -> TokenizedName:
    texts, values, end = [""], [], 0
    timestamps: tuple[Timestamp, ...] = ()
    if re.search(_YEAR, name) and (dates := list(re.finditer(_DATE, name))):
        timestamps, name = _parse_date(dates[-1]), re.sub(_DATE, "~", name)
    for match in re.finditer(_TOKEN, name) if re.search(r"\d|nan|inf", name.lower()) else ():
        texts[-1] += name[end : match.start()]
        end = match.end()
        if match["number"]:
            values.append(_parse_value(match["number"].lower(), match["unit"]))
            texts.append("")
        else:
            texts[-1] += "~" if match["noise"] else match[0]
    texts[-1] += name[end:]
    numbers = [NumberToken(texts[index], value, texts[index + 1]) for index, value in enumerate(values)]
    return TokenizedName(numbers, "#".join(texts), timestamps)


def _parse_value(digits: str, unit: str | None) -> float:
    text = digits.replace(",", "").replace("p", ".").replace("_", ".")
    if text.isdigit() and not unit:
        return int(text)
    value = float(text) * _UNITS.get((unit or "").lower(), 1)
    is_count = bool(unit) or ("e" in text and "e-" not in text)  # as 2.5k and 2e5 are
    return round(value) if is_count and value < 1e30 else value


def _parse_date(match: re.Match[str]) -> tuple[Timestamp, ...]:
    digits = re.sub(r"\D", "", match[0])
    pairs = tuple(int(digits[start : start + 2]) for start in range(0, len(digits), 2))
    if not match["year_last"]:
        return (pairs,)
    first, second, *year = pairs[:4]
    return (*year, second, first, *pairs[4:]), (*year, first, second, *pairs[4:])

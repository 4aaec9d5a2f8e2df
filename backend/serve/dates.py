"""Telling that a system prompt differs from an earlier one only in the date that it states."""

import re
from collections.abc import Iterator
from datetime import date
from itertools import islice, product

_WEEKDAYS = ("", "{d:%a} ", "{d:%a}, ", "{d:%A} ", "{d:%A}, ")
_DAYS = ("{d.day}", "{d:%d}", "{d.day:2}", "{ordinal}")
_IN_WORDS = (
    form
    for month, day in product(("{d:%b}", "{d:%B}"), _DAYS)
    for form in (
        f"{month} {day}, {{d.year}}",
        f"{month} {day} {{d.year}}",
        f"{day} {month} {{d.year}}",
    )
)
_IN_DIGITS = (
    separator.join(order)
    for separator, (month, day) in product("-/.", (("{d:%m}", "{d:%d}"), ("{d.month}", "{d.day}")))
    for order in (("{d.year}", month, day), (month, day, "{d.year}"), (day, month, "{d.year}"))
)
_DATES = (*_IN_WORDS, *_IN_DIGITS)
_FORMATS = (
    *(weekday + form for weekday, form in product(_WEEKDAYS, _DATES)),
    *(form + weekday for form, weekday in product(_DATES, (" ({d:%a})", " ({d:%A})", ", {d:%A}"))),
)
_MAX_VERSIONS = 256


def backdated(text: str, stated: date, earlier: date) -> Iterator[str]:
    """The texts that `text` may have been on an earlier day, if it now states `stated`.

    There may be several. "May 10" may have been "May 9" or "May 09", and a date may also be part
    of the fixed text, such as a deadline.
    """
    earlier_spellings: dict[str, dict[str, None]] = {}
    for form in _FORMATS:
        earlier_spellings.setdefault(_spelt(stated, form), {})[_spelt(earlier, form)] = None
    present = sorted((each for each in earlier_spellings if each in text), key=len, reverse=True)
    if not present:
        return
    # With one group in the pattern, every second piece is a date.
    pieces = re.split(rf"(?<!\d)({'|'.join(map(re.escape, present))})(?!\d)", text)
    choices = [
        [*earlier_spellings[piece], piece] if number % 2 else [piece]
        for number, piece in enumerate(pieces)
    ]
    yield from map("".join, islice(product(*choices), _MAX_VERSIONS))


def _spelt(day: date, form: str) -> str:
    suffix = {1: "st", 2: "nd", 3: "rd", 21: "st", 22: "nd", 23: "rd", 31: "st"}.get(day.day, "th")
    return form.format(d=day, ordinal=f"{day.day}{suffix}")

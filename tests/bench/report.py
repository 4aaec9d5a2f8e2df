"""One line of the benchmark's table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    what: str
    ratio: float
    target: str
    met: bool | None
    detail: str


def at_most(what, ratio, most, detail):
    return Row(what, ratio, f"at most {most}", ratio <= most, detail)


def at_least(what, ratio, least, detail):
    return Row(what, ratio, f"at least {least}", ratio >= least, detail)


def reported(what, ratio, detail):
    return Row(what, ratio, "reported", None, detail)

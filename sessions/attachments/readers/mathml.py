"""MathML as TeX. Its text alone would turn a half into 12, and ten cubed into 103."""

import re

from bs4 import Tag

# What each element makes of its children, in order.
_LAYOUTS = {
    "mfrac": r"\frac{{{0}}}{{{1}}}",
    "mroot": r"\sqrt[{1}]{{{0}}}",
    "msup": "{0}^{{{1}}}",
    "msub": "{0}_{{{1}}}",
    "msubsup": "{0}_{{{1}}}^{{{2}}}",
    "mover": r"\overset{{{1}}}{{{0}}}",
    "munder": r"\underset{{{1}}}{{{0}}}",
    "munderover": "{0}_{{{1}}}^{{{2}}}",
}
_UNSEEN = ("annotation", "annotation-xml", "mphantom")
# Invisible operators, such as the one for multiplication.
_INVISIBLE = dict.fromkeys(range(0x2061, 0x2065))


def as_tex(formula: Tag) -> str:
    """The TeX that the formula was made from, if it carries that."""
    source = formula.find(True, attrs={"encoding": re.compile("x-(la)?tex", re.IGNORECASE)})
    return " ".join((source.get_text() if source else _converted(formula)).split())


def _converted(element: Tag) -> str:
    name, children = _name(element), element.find_all(recursive=False)
    if name in _UNSEEN:
        return ""
    if not children:
        text = element.get_text().strip().translate(_INVISIBLE)
        return rf"\text{{ {text} }}" if name == "mtext" and text else text
    parts = [_converted(child) for child in children]
    if name == "mfrac" and re.fullmatch(r"0[a-z]*", str(element.get("linethickness", ""))):
        return "{" + r" \atop ".join(parts) + "}"
    if name in _LAYOUTS:
        if name.startswith("ms") and children[0].find():
            parts[0] = f"{{{parts[0]}}}"
        return _LAYOUTS[name].format(*parts, "", "")
    if name == "msqrt":
        return rf"\sqrt{{{' '.join(parts)}}}"
    if name == "mfenced":
        between = str(element.get("separators", ",")).strip()[:1] or " "
        return f"{element.get('open', '(')}{between.join(parts)}{element.get('close', ')')}"
    if name == "mtable":
        return r"\begin{matrix}" + r" \\ ".join(parts) + r"\end{matrix}"
    if name == "mmultiscripts":
        names = [_name(child) for child in children]
        split = names.index("mprescripts") if "mprescripts" in names else len(names)
        return f"{_scripts(parts[split + 1 :])}{parts[0]}{_scripts(parts[1:split])}"
    return (" & " if name in ("mtr", "mlabeledtr") else " ").join(parts)


def _scripts(parts: list[str]) -> str:
    """Subscripts and superscripts, which come in turn."""
    return "".join(f"{{}}{'_^'[at % 2]}{{{part}}}" for at, part in enumerate(parts) if part)


def _name(element: Tag) -> str:
    return element.name.rpartition(":")[2]

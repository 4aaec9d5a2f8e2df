"""Text in the fonts Symbol and Wingdings, which draw other signs than their codes stand for.

In Symbol, "m" is drawn as μ, so reading it as it is stored would turn μg into mg.
"""

_SYMBOL_RANGES = {
    0x20: " !∀#∃%&∋()∗+,−./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾"
    "αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}∼",
    0xA0: "€ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊⟨®©™∑",
}
_FONTS = {
    "symbol": {
        code: sign
        for first, signs in _SYMBOL_RANGES.items()
        for code, sign in enumerate(signs, first)
    },
    # Only the boxes, ticks, bullets and arrows that documents commonly use.
    "wingdings": dict(zip(b" oq\xa8\xfb\xfc\xfd\xfel\xa7\xdf\xe0", " ☐☐☐✗✓☒☑●▪←→", strict=True)),
}
# Office stores a sign either by its code, or by that code moved into Unicode's private area.
_PRIVATE_AREA = 0xF000


def is_symbol_font(font: str) -> bool:
    return font.lower() in _FONTS


def as_drawn(text: str, font: str) -> str:
    """A code of one byte whose sign is not known becomes a mark."""
    signs = _FONTS.get(font.lower(), {})

    def drawn(character: str) -> str:
        code = ord(character)
        if code >> 8 not in (0, _PRIVATE_AREA >> 8):
            return character
        return signs.get(code & 0xFF, "[symbol]")

    return "".join(map(drawn, text))

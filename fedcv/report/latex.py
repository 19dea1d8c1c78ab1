"""Tables as LaTeX that needs no package, and fits one column of a two-column paper, or else both."""

import math
import re
import unicodedata
from collections.abc import Iterator

Entry = tuple[str, bool]
"""A cell's text, and whether it is bold."""

# In points, for type of 8 points. The narrowest of the usual columns is that of LaTeX's own article class.
# So is the narrowest page, which is all that a float across both columns gets in a document with one.
_COLUMN, _PAGE, _GAP, _WIDEST_NAME, _WIDEST_CELL = 229.0, 345.0, 5.0, 70.0, 90.0
_NEVER_SPLIT = 6
"""So many columns stay together, and wrap their text if they must."""
_LINES_A_FLOAT, _LONGEST_WORD, _LONGEST_CAPTION = 40, 9, 1200
_WIDTHS = {
    **dict.fromkeys(" .,:;'!|[]il", 2.8),
    **dict.fromkeys("-()fjrst", 3.8),
    **dict.fromkeys("0123456789abcdeghknopquvxyz_/*$†", 5.0),
    **dict.fromkeys("MWm@%#—", 10.0),
}
"""Upper bounds, in bold Computer Modern. Any other character that it has counts as 8."""
_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # after \\ these would be its arguments
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "−": "$-$",
    "×": r"$\times$",
    "λ": r"$\lambda$",
    "²": r"\textsuperscript{2}",
    "†": r"\textsuperscript{\dag}",
    **{character: character for character in "ßæœøłÆŒØŁ–—…‘’“”°"},
}
_ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327"
_GREEK = "αβγδεζηθικμνξπρστυφχψω"
_OTHER = r"\providecommand{\fedcvchar}[2]{\ifdefined\Umathchar#1\else{\tiny U+#2}\fi}"
"""pdfLaTeX has no glyph for such a character, and shows its number. XeLaTeX and LuaLaTeX take it from the font."""
_RULES = r"\providecommand{\toprule}{\hline}\providecommand{\midrule}{\hline}\providecommand{\bottomrule}{\hline}"


def floats(caption: str, header: list[str], rows: list[list[Entry]]) -> str:
    """Columns that do not fit a page continue in a further block, and rows that do not in a further float."""
    columns = [[row[number][0] for row in rows] for number in range(len(header))]
    widths = [
        min(
            max([*map(_width, column), *(_width(word[:_LONGEST_WORD]) for word in title.split()), 10.0]),
            _WIDEST_CELL if number else _WIDEST_NAME,
        )
        for number, (title, column) in enumerate(zip(header, columns, strict=True))
    ]
    room, widths = _fitted(widths, max(map(_width, " ".join([header[0], *columns[0]]).split()), default=0))
    kind = "table" if room == _COLUMN else "table*"
    pages: list[list[str]] = [[]]
    used = 0
    for chosen in _panels(widths, room):
        for lines, block in _blocks(
            [header[n] for n in chosen], [[row[n] for n in chosen] for row in rows], [widths[n] for n in chosen], room
        ):
            if pages[-1] and used + lines > _LINES_A_FLOAT:
                pages, used = [*pages, []], 0
            pages[-1].append(block)
            used += lines
    short = caption if len(caption) <= _LONGEST_CAPTION else f"{caption[:_LONGEST_CAPTION]}…"
    captions = [
        rf"\caption[]{{{escape(short, _COLUMN / 2)}}}",
        *[r"\addtocounter{table}{-1}\caption[]{Continued.}"] * len(pages),
    ]
    parts = []
    for own, blocks in zip(captions, pages, strict=False):
        body = "\n\\par\\medskip\n".join(blocks)
        start = [
            rf"\begin{{{kind}}}[tbp]",
            _RULES,
            *[_OTHER] * (r"\fedcvchar" in own + body),
            r"\centering\emergencystretch=\linewidth",
            own,
        ]
        style = rf"\smallskip\fontsize{{8}}{{10}}\selectfont\setlength{{\tabcolsep}}{{{_GAP / 2}pt}}"
        parts += [*start, style, body, rf"\end{{{kind}}}"]
    return "\n".join([*parts, ""])


def escape(text: str, room: float) -> str:
    """Text as text. A word that is wider than ``room`` may break."""
    words = re.sub(r"[\x00-\x1f\x7f]+", " ", unicodedata.normalize("NFC", text)).split(" ")
    escaped = " ".join(
        r"\allowbreak{}".join("".join(map(_character, p)) for p in _pieces(word, room)) for word in words
    )
    return re.sub("-(?=-)", "-{}", escaped).replace(r" $\pm$ ", r"\,$\pm$\,")


def _pieces(word: str, room: float) -> Iterator[str]:
    """After its punctuation if that is enough, and else anywhere."""
    for part in [word] if _width(word) <= room else re.split(r"(?<=[._=/,-])(?=\D)", word):
        yield from [part] if _width(part) <= room else part


def _character(character: str) -> str:
    if character in _ESCAPES or character.isascii():
        return _ESCAPES.get(character, character)
    if character in _GREEK:
        return f"$\\{unicodedata.name(character).split()[-1].lower()}$"
    parts = unicodedata.normalize("NFD", character)
    if parts[0].isascii() and ord(character) < 0x180 and all(accent in _ACCENTS for accent in parts[1:]):
        return character
    return rf"\fedcvchar{{{character}}}{{{ord(character):04X}}}"


def _width(text: str) -> float:
    spaced = text.replace(" ± ", ".±")  # thin spaces
    return sum(_WIDTHS.get(c, 26.0 if r"\fedcvchar" in _character(c) else 8.0) for c in spaced)


def _fitted(widths: list[float], longest_word: float) -> tuple[float, list[float]]:
    """The table's width, and its columns'. Names wrap between their words if that lets it stay in one column."""
    gaps = _GAP * (len(widths) - 1)
    left = _COLUMN - gaps - sum(widths[1:]) - 0.01
    if left >= min(widths[0], max(longest_word, 10.0)):
        return _COLUMN, [min(widths[0], left), *widths[1:]]
    share = min(1, (_PAGE - gaps - 1) / sum(widths)) if len(widths) <= _NEVER_SPLIT else 1
    return _PAGE, [share * width for width in widths]


def _panels(widths: list[float], room: float) -> Iterator[list[int]]:
    """The numbers of the columns that stand side by side. Each panel starts with the names."""
    chosen = [0]
    for number in range(1, len(widths)):
        if len(chosen) > 1 and sum(widths[n] + _GAP for n in chosen) + widths[number] > room:
            yield chosen
            chosen = [0]
        chosen.append(number)
    yield chosen


def _blocks(header: list[str], rows: list[list[Entry]], widths: list[float], room: float) -> Iterator[tuple[int, str]]:
    """Each ``tabular``, and about how many lines it takes. The names' column has the room that the others leave."""
    gaps = _GAP * (len(widths) - 1)
    share = (room - gaps - sum(widths)) / len(widths) / 2
    widths = [room - gaps - sum(widths[1:]) - share * (len(widths) - 1), *(width + share for width in widths[1:])]
    parts = "".join(rf"p{{{math.floor(1000 * width / room) / 1000}\linewidth}}" for width in widths)

    def line(entries: list[Entry]) -> tuple[int, str]:
        texts = [escape(text, width) for (text, _), width in zip(entries, widths, strict=True)]
        texts = [rf"\textbf{{{text}}}" if bold else text for text, (_, bold) in zip(texts, entries, strict=True)]
        cells = [rf"\raggedright {texts[0]}", *(rf"\raggedleft {text}" for text in texts[1:])]
        height = max(math.ceil(_width(text) / width) for (text, _), width in zip(entries, widths, strict=True))
        return max(height, 1), " & ".join(cells) + r" \tabularnewline"

    top, head = line([(title, False) for title in header])
    chunks: list[list[tuple[int, str]]] = [[]]
    for height, text in map(line, rows):
        if chunks[-1] and top + sum(lines for lines, _ in chunks[-1]) + height > _LINES_A_FLOAT:
            chunks.append([])
        chunks[-1].append((height, text))
    for chunk in chunks:
        lines = [
            rf"\begin{{tabular}}{{@{{}}{parts}@{{}}}}",
            r"\toprule",
            head,
            r"\midrule",
            *(text for _, text in chunk),
        ]
        yield 2 + top + sum(height for height, _ in chunk), "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])

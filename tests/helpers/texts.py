"""Random texts of many scripts, with emoji, combining marks, odd spaces and added tokens."""

import random

from benchmarks import text as prose

RANGES = [
    *((0x20, 0x7F), (0, 0x20), (0x7F, 0x250), (0x250, 0x370), (0x370, 0x530), (0x590, 0x700)),
    *((0x900, 0xE80), (0x1000, 0x1200), (0x1AB0, 0x1B00), (0x1DC0, 0x2000), (0x2000, 0x2800)),
    *((0x3000, 0x3400), (0x4E00, 0x5000), (0xAC00, 0xD7A4), (0xF900, 0x10000), (0x1D100, 0x1D800)),
    *((0x1F1E6, 0x1F200), (0x1F300, 0x1FB00), (0x20000, 0x30000), (0, 0xD800), (0xE000, 0x110000)),
]
SPACES = [
    *" " * 12,
    *"\t\n\r\v\f\x1c\x85\xa0\u1680\u2003\u200b\u2028\u202f\u3000\ufeff▁",
    "\r\n",
    "  ",
]
MARKS = "\u0301\u0308\u0323\u0334\u0345\u034f\u093c\u094d\u200d\u3099\ufe0f\U0001f3fd\U0001d165"
PIECES = [
    *(
        "'s",
        "'T",
        "'LL",
        "'\u017f",
        "n't",
        " .",
        " ,",
        "##",
        "12345",
        "\uff13",
        "½",
        "İ",
        "Σ",
        "ß",
        "ﷺ",
        "ｶﾞ",
    ),
    *("👩‍👩‍👧", "👩‍™", "❤️", "क्षि", "क्\u0958", "각", "\u0600a", "<0x41>", "\ufffd", "a" * 101),
]
WORDS = prose.page().split()


def random_texts(count, own_words=(), seed=0):
    draw = random.Random(seed)
    own = [*own_words, *(word[:-1] for word in own_words), "x"]

    def run():
        low, high = draw.choice(RANGES)
        return "".join(chr(draw.randrange(low, high)) for _ in range(draw.randint(1, 5)))

    kinds = [run, run, *(lambda x=x: draw.choice(x) for x in (WORDS, SPACES, MARKS, PIECES, own))]
    weights = [3, 3, 4, 7, 2, 2, 1]
    return [
        "".join(make() for make in draw.choices(kinds, weights, k=draw.randrange(25)))
        for _ in range(count)
    ]

"""Text to test with."""

import random

PROSE = (
    "The ferry left the harbour at six, an hour before the fog came in. Nobody on board knew that "
    "the second engine had been repaired with parts from a tractor, and nobody would have minded. "
    "By noon they had covered 48 miles.\n\nA language model reads a sequence of tokens and gives a "
    "probability to each token that might follow. It has no other skill, yet that one is enough to "
    "translate, to summarise and to write programs:\n\n"
    "def mean(values):\n    total = 0\n    for value in values:\n        total += value\n"
    "    return total / len(values)\n\n"
    'Le café était fermé, so we walked on to the station. "It\'s 3.5 km," she said, "and I don\'t '
    'trust those clouds." We were soaked by the time we reached the bridge, where a man was '
    "selling umbrellas for £12 each. Water boils at 100 °C at sea level, and at about 71 °C on the "
    "summit of Everest, which is why tea tastes worse there. In 1969 two people walked on the Moon "
    "while a third circled above them, out of contact with the Earth for part of every orbit. "
    "Bread needs only flour, water, salt and time; most of the skill lies in leaving it alone."
)

_PARTS = [
    *["hello", "world", "Hello", "WORLD", "camelCase", "HTTPServer", "the", "a", "I", "x"],
    *["'s", "'S", "'t", "'re", "'RE", "'ve", "'m", "'ll", "'Ll", "'d", "'", "’s", "don't", "'ſ"],
    *["0", "7", "42", "333", "2024", "1234567", "3.14", "٣٤٥", "½", "Ⅻ", "１２", "²"],
    *[" ", " ", " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\r", "\t", " \n ", "\v", "\f"],
    *["\u00a0", "\u3000", "\u2028", "\x85", "\u200b", "\u200d", "\ufeff", "\x1c", "\x00", "\x7f"],
    *'.,!?;:()[]{}<>/\\|-_=+*&^%$#@~`"',
    *["...", "//", "?!", "…", "。", "，", "、", "！", "«", "—", "€", "©", "→", "।", "،", "▁"],
    *["café", "cafe\u0301", "Éé", "ÜBER", "ß", "ǅ", "İ", "Привет", "мир", "Ελλάδα", "שלום"],
    *[
        "مرحبا",
        "हिन्दी",
        "ไทย",
        "你好",
        "世界",
        "〇々",
        "𠀀",
        "かな",
        "カナー",
        "한국어",
        "ｱｲ",
        "Ａｂ",
    ],
    *["😀", "👍🏽", "👨‍👩‍👧", "🇫🇷", "❤️", "\ue000", "\U000e0041"],
]


def mixed_strings(count, specials=(), seed=0):
    """Short runs of many scripts, digits, contractions, emoji and white space."""
    draw = random.Random(seed)
    parts = [*_PARTS, *specials, *specials]
    return ["".join(draw.choices(parts, k=draw.randint(1, 14))) for _ in range(count)]

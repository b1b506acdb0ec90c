"""Small tokenizers that between them have every part that Ingot supports."""

import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as n
from tokenizers import pre_tokenizers as p

from tests.helpers.texts import random_texts

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ADDED = [
    AddedToken("<mask>", lstrip=True, special=True),
    AddedToken("<|end|>", rstrip=True, special=True),
    AddedToken("The", single_word=True, normalized=True),
    AddedToken("  ", normalized=False),
    AddedToken("<|end", normalized=False),
]


def trained(model, normalizer=(), splitter=(), decoder=None, size=600, **changes):
    made = Tokenizer(model)
    made.normalizer = n.Sequence(list(normalizer)) if normalizer else None
    made.pre_tokenizer, made.decoder = p.Sequence(list(splitter)), decoder
    settings = {"vocab_size": size, "special_tokens": ["<unk>", "<s>"], "show_progress": False}
    if isinstance(model, models.Unigram):
        trainer = trainers.UnigramTrainer(**settings, unk_token="<unk>")
    elif isinstance(model, models.WordPiece):
        trainer = trainers.WordPieceTrainer(**settings, limit_alphabet=200)
    else:
        affixes = {
            x: getattr(model, x) for x in ("continuing_subword_prefix", "end_of_word_suffix")
        }
        given = {name: x for name, x in affixes.items() if x}
        trainer = trainers.BpeTrainer(**settings, limit_alphabet=200, **given)
    corpus = ["".join(x for x in text if x < "\u0100" or x in "▁") for text in random_texts(400)]
    made.train_from_iterator(corpus, trainer)
    saved = json.loads(made.to_str())
    saved["model"] |= changes
    if changes.get("byte_fallback"):
        tokens, known = [f"<0x{x:02X}>" for x in range(250)], saved["model"]["vocab"]
        if isinstance(known, list):
            known += [[x, -9.0] for x in tokens if x not in dict(known)]
        for token in tokens if isinstance(known, dict) else ():
            known.setdefault(token, len(known))
    made = Tokenizer.from_str(json.dumps(saved))
    made.add_tokens(ADDED)
    made.post_processor = processors.TemplateProcessing("<s> $A <s>", special_tokens=[("<s>", 1)])
    return made


def pairs(**settings):
    return models.BPE(unk_token="<unk>", **settings)


def pieces():
    return models.WordPiece(unk_token="<unk>", max_input_chars_per_word=20)


def like_llama2():
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    marks = n.Prepend("▁"), n.Replace(" ", "▁")
    return trained(pairs(), marks, (), decoder, byte_fallback=True, fuse_unk=True)


def split_by(pattern, behavior, invert=False):
    return lambda: trained(pieces(), (), [p.Split(Regex(pattern), behavior, invert)])


KINDS = {
    "llama2": like_llama2,
    "llama3": lambda: trained(
        models.BPE(),
        [n.NFC()],
        [p.Split(Regex(LLAMA3), "isolated"), p.ByteLevel(False, use_regex=False)],
        decoders.ByteLevel(),
        ignore_merges=True,
    ),
    "falcon": lambda: trained(
        pairs(), (), [p.Punctuation("contiguous"), p.ByteLevel(), p.Digits()], decoders.ByteLevel()
    ),
    "affixes": lambda: trained(
        pairs(continuing_subword_prefix="##", end_of_word_suffix="</w>"),
        [n.NFKC(), n.Replace(Regex(r"\s+"), " "), n.Lowercase()],
        [p.Whitespace()],
    ),
    "bert": lambda: trained(
        pieces(), [n.BertNormalizer()], [p.BertPreTokenizer()], decoders.WordPiece()
    ),
    "albert": lambda: trained(
        models.Unigram(),
        [n.Nmt(), n.Strip(), n.NFKD(), n.StripAccents(), n.Replace(Regex(" {2,}"), " ")],
        [p.Metaspace()],
        decoders.Metaspace(),
    ),
    "first": lambda: trained(
        models.Unigram(),
        (),
        [p.CharDelimiterSplit("e"), p.Metaspace(prepend_scheme="first", split=False)],
        decoders.Sequence([decoders.ByteFallback()]),
        byte_fallback=True,
    ),
    "previous": split_by(r"[a-e]+?[f-z]|\s++|.$", "merged_with_previous"),
    "next": split_by(r"(?:a|ab)(?:c|bc)?|\d{2}|[[:punct:]](?=\s)", "merged_with_next"),
    "inverted": split_by(r"[\p{L}&&[^a-m]]{,2}[a-m]|\x{20}\z", "merged_with_next", invert=True),
    "kept": split_by(r"\w?+\w|\n", "removed", invert=True),
}

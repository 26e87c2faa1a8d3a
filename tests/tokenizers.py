"""Small real tokenizers of each family, trained on the standard library. `folder(name)` gives one as a folder."""

import atexit
import functools
import inspect
import json
import shutil
import tempfile
from pathlib import Path

from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2 = LLAMA3.replace("{1,3}", "")

BYTE_LEVEL = ["gpt2", "llama3", "qwen2", "digits", "prefix-space"]
SENTENCEPIECE = ["llama2", "mistral"]
OPAQUE = ["unigram", "wordpiece"]  # Their ids do not spell the text.

CORPUS = [*inspect.getsource(tempfile).split("\n\n"), *["日本語のテキストです。 Привет, мир! naïve café 🙂🙂"] * 30]
CODE = inspect.getsource(json.decoder)

_BITS = [
    *" \n\t\r'\"(){};=+.x0",
    *[
        "  ",
        "    ",
        "\n\n",
        "\r\n",
        "'s",
        "'LL",
        "def ",
        "return",
        "123456",
        " self",
        "_name",
        "é",
        "日本語",
        "の",
        "🙂",
    ],
    *["<|endoftext|>", "<fim_middle>", "<|fim_prefix|>", "<mask_1>", "</s>", "<s>", "\u088f", "\ufdd3", "\u00a0", "²"],
]
# Any text at all, with a bias towards what trips tokenizers.
texts = st.lists(st.sampled_from(_BITS) | st.text(max_size=4), max_size=60).map("".join)


@functools.cache
def _root():
    root = tempfile.mkdtemp(prefix="datakit-tokenizers-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return Path(root)


@functools.cache
def folder(name):
    tokenizer, config = {**dict.fromkeys(BYTE_LEVEL, _byte_level), **dict.fromkeys(SENTENCEPIECE, _sentencepiece)}.get(
        name, _opaque
    )(name)
    path = _root() / name
    path.mkdir()
    tokenizer.save(str(path / "tokenizer.json"))
    (path / "tokenizer_config.json").write_text(json.dumps(config))
    return str(path)


def reference(path):
    """The saved tokenizer in `path`, with special-token text as ordinary text."""
    tokenizer = Tokenizer.from_file(str(Path(path) / "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    return tokenizer


def _with_bos(tokenizer, bos):
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
    )


def _byte_level(name):
    tokenizer = Tokenizer(models.BPE(ignore_merges=name == "llama3"))
    pattern = {"llama3": LLAMA3, "qwen2": QWEN2}.get(name)
    level = pre_tokenizers.ByteLevel(add_prefix_space=name == "prefix-space", use_regex=pattern is None)
    before = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    before += [pre_tokenizers.Digits(individual_digits=True)] if name == "digits" else []
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*before, level]) if before else level
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=level.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_special_tokens(["<|endoftext|>"])
    if name == "llama3":
        tokenizer.add_special_tokens(["<|begin_of_text|>"])
        _with_bos(tokenizer, "<|begin_of_text|>")
        return tokenizer, {"bos_token": "<|begin_of_text|>", "eos_token": "<|endoftext|>"}
    if name == "qwen2":  # As in Qwen's own files, the sentinels are not special.
        tokenizer.normalizer = normalizers.NFC()
        names = ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<tool_call>")
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in names])
    if name == "digits":
        tokenizer.add_special_tokens(["<fim_prefix>", "<fim_middle>", "<fim_suffix>"])
    return tokenizer, {"eos_token": "<|endoftext|>"}


def _sentencepiece(name):
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(
        [line for text in CORPUS for line in text.splitlines()],
        trainers.BpeTrainer(vocab_size=600, limit_alphabet=100, show_progress=False),
    )
    learned = json.loads(learner.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"], "▁▁", "▁▁▁▁"]
    merges = [*map(tuple, learned["merges"]), ("▁", "▁"), ("▁▁", "▁▁")]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    if name == "llama2":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    _with_bos(tokenizer, "<s>")
    return tokenizer, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def _opaque(name):
    options = {"vocab_size": 500, "special_tokens": ["<unk>", "</s>"], "show_progress": False}
    if name == "unigram":
        tokenizer, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(unk_token="<unk>", **options)
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    else:
        tokenizer, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**options)
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer, {"eos_token": "</s>", "unk_token": "<unk>"}

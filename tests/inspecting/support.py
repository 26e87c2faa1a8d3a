"""A small corpus, small tokenizers and the command, for the tests of `inspect` and `eval`."""

import json
import random
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.outputs import invoke

# What a page or a terminal would obey.
MARKUP = '</pre></span><script>document.title="ran"</script><img src="missing.png"> &amp; {{ 7 * 7 }} [bold]x[/bold]'
ESCAPES = "\x1b[2J\x1b]0;title\x07\x9b31m\u202e"
ODD_NAME = 'a"><marquee>\x1b[31m\nname.py'


def command(*words, status=0, env=None):
    """What `datakit WORDS` prints, run in this process: stdout, or stderr if it is to fail."""
    plain = {"FORCE_COLOR": None, "NO_COLOR": None, "TTY_COMPATIBLE": None, "TERM": "xterm"}
    result = invoke(*words, env=plain | (env or {}))
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def inspected(*words):
    return json.loads(command("inspect", *words, "--json"))


def write_files(folder, files):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        Path(folder, name).write_bytes(text.encode())
    return folder


def python_files(count=40):
    rng = random.Random(0)
    return {
        f"f{i}.py": "".join(
            f"def größe_{i}_{j}(x):\n    return x * {rng.random():.3f}\n" for j in range(rng.randint(1, 30))
        )
        for i in range(count)
    }


def write_tokenizer(folder, texts, size=400, sentencepiece=False, special=()):
    """Byte-level BPE or, with `sentencepiece`, BPE with an implicit leading space, byte fallback and a BOS."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=sentencepiece))
    options = {"vocab_size": size, "special_tokens": ["<|endoftext|>", "<s>", *special], "show_progress": False}
    if sentencepiece:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        options["initial_alphabet"] = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(**options))
    spec = json.loads(tokenizer.to_str())
    if sentencepiece:
        vocab = spec["model"]["vocab"]
        vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    config = {"eos_token": "<|endoftext|>", "bos_token": "<s>", "add_bos_token": sentencepiece}
    return write_files(folder, {"tokenizer.json": json.dumps(spec), "tokenizer_config.json": json.dumps(config)})

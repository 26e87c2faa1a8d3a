"""Tokenizing text with the fastest engine that gives the same ids as Hugging Face `tokenizers`, the reference."""

import functools

import numpy as np
import pyarrow as pa

from datakit.arrays.copying import concatenate, take
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import Ragged, RaggedBuilder, from_texts, read_only, replace_items, to_strings
from datakit.arrays.utf8 import FIRST_NON_ASCII, LONGEST_CHARACTER, starts_character
from datakit.errors import DatakitError
from datakit.tokenization.engines import Engine, Reference, WordCache, encode_any_length, encode_in_windows
from datakit.tokenization.gigatoken_engine import Gigatoken
from datakit.tokenization.known_configs import (
    GIGATOKEN,
    WORD_CACHE,
    find_boundaries,
    known_pre_tokenizer,
    no_boundaries,
    unknown_part,
)
from datakit.tokenization.tokenizer import Json, Tokenizer, is_byte_level, steps
from datakit.tokenization.tokens import Tokens, misspelled, place_tokens, spell
from datakit.wording import first_line

_SAMPLE_BYTES = 1024
_SAMPLES_BEFORE_RUN = 16
_SAMPLES_PER_TASK = 2
_BLOCK_BYTES = 1 << 20  # Tokenizing in runs needs many times the text's size in memory.

_PROBED_TOKENS = 40  # So many of the first added tokens are probed, and so many of the last.
_PROBES = [
    "",
    " ",
    "a",
    " leading and trailing  ",
    "\n\n\tpublic static void main(String[] args) {\r\n        return x1 +  0x1F_00L;\n    }\n\n\n",
    "I'm sure THEY'RE fine, it's 1234567 o'clock; we'LL see 'd' ''s",
    "".join(" " * n + "x" + "\t" * (n % 11) + "\n" for n in range(0, 40, 3)) + " " * 70,
    "".join(map(chr, range(128))),
    "naïve cafe\u0301 Ångström \u212b ½ ² ٣ Привет мир 日本語のテキスト 한국어 \u00a0\u2003\u0085x ▁▁a",
    "emoji 👩‍💻🙂 \u088f's \u07fd\u0334 \U00050000\ufeff\ufffd\ufdd3 end",
]


class Encoder:
    """`engine` and `reason` say which engine runs, and why. Nothing else about the results depends on it."""

    def __init__(self, tokenizer: Tokenizer, engine: str = "auto") -> None:
        self.tokenizer = tokenizer
        self.leading_space = tokenizer.after_cut is not tokenizer
        self.spellings = tokenizer.spellings
        self._widths = None if self.spellings is None else self.spellings.lengths.astype(np.int32)

        unknown = unknown_part(tokenizer.spec)
        self.boundaries = no_boundaries()
        if not unknown and self.spellings is not None:
            self.boundaries = find_boundaries(tokenizer.spec, self.spellings)
        # Only in texts with a byte from this one up can a normalizer make a change that keeps the length.
        self._least_changeable_byte = None
        if unknown:
            self._least_changeable_byte = 0
        elif is_byte_level(tokenizer.spec) and steps(tokenizer.spec["normalizer"]):  # Then it is NFC.
            self._least_changeable_byte = FIRST_NON_ASCII

        self._reference = Reference(tokenizer)
        self._reference_after_cut = Reference(tokenizer.after_cut) if self.leading_space else self._reference
        self._use_reference(f"a faster engine is not known to be exact with {unknown}" if unknown else "as asked")
        if engine == "auto" and not unknown:
            known = known_pre_tokenizer(tokenizer.spec)
            self._try_engine(known.engine if known else GIGATOKEN)

    def _use_reference(self, reason: str) -> None:
        self._at_start: Engine = self._reference
        self._after_cut: Engine = self._reference_after_cut
        self.engine = "tokenizers"
        self.reason = reason

    def _try_engine(self, name: str) -> None:
        engine = WordCache if name == WORD_CACHE else Gigatoken
        try:
            self._after_cut = engine(self.tokenizer.after_cut, self.boundaries)
            # Without boundaries it divides no text, whose parts would each get a leading space.
            self._at_start = Gigatoken(self.tokenizer, no_boundaries()) if self.leading_space else self._after_cut
        except Exception as error:
            self._use_reference(f"{name} refuses this tokenizer ({first_line(error)})")
            return
        self.engine = name
        self.reason = "a known config; it matches `tokenizers` on probes and on samples"
        if not self._agrees(from_texts(_probes(self.tokenizer.spec))):
            self._use_reference(f"{self.engine} differs from `tokenizers` on a probe")

    def _agrees(self, texts: Ragged) -> bool:
        if self.engine == "tokenizers":
            return True
        if not _equal(self._at_start.encode(texts), self._reference.encode(texts)):
            return False
        if not self.leading_space:
            return True
        return _equal(self._after_cut.encode(texts), self._reference_after_cut.encode(texts))

    def check_on_sample(self, texts: Ragged) -> None:
        """Before a run: fall back to the reference unless the engines agree on a sample of the real data."""
        if not self._agrees(_sample(texts, _SAMPLES_BEFORE_RUN)):
            self._use_reference(f"{self.engine} differs from `tokenizers` on a sample of the data")

    def spot_check(self, texts: Ragged) -> None:
        """During a run, when it is too late to fall back."""
        if not self._agrees(_sample(texts, _SAMPLES_PER_TASK)):
            raise DatakitError(
                f"{self.engine} and `tokenizers` differ on a sample of this data, so finished shards may be wrong too. "
                "Run again with --engine tokenizers --overwrite, and please report this."
            )

    def encode(self, texts: Ragged, follows_cut: Array | bool = False) -> Ragged:
        """The ids of each text. One that `follows_cut` gets no implicit leading space."""
        follows = np.broadcast_to(follows_cut, texts.size)
        if not self.leading_space or not follows.any():
            return encode_any_length(texts, self._at_start, self._after_cut)
        if follows.all():
            return encode_any_length(texts, self._after_cut, self._after_cut)
        at_start = np.flatnonzero(~follows)
        after_cut = np.flatnonzero(follows)
        ids = [self.encode(take(texts, at_start)), self.encode(take(texts, after_cut), follows_cut=True)]
        return take(concatenate(ids), np.argsort(np.concatenate([at_start, after_cut])))

    def encode_fragments(self, texts: Ragged, follows_cut: Array) -> tuple[Ragged, Array]:
        """As `encode`, and whether each fragment's ids spell all of it. A normalizer might strip its edges."""
        ids = self.encode(texts, follows_cut)
        if self._widths is None:
            return ids, np.ones(texts.size, bool)
        _, surplus = place_tokens(texts, ids, self._widths)
        has_implicit_space = (surplus == 1) & self.leading_space & ~follows_cut
        return ids, (surplus == 0) | has_implicit_space

    def spell(self, ids: Array) -> bytes:
        """The text of these ids, with the implicit leading space if there is one."""
        if self.spellings is None:
            return self.tokenizer.reference.decode(ids.tolist(), skip_special_tokens=False).encode()
        return spell(read_only(ids), self.spellings).values.tobytes()

    def tokenize(self, texts: Ragged, follows_cut: Array | bool = False) -> Tokens:
        """As `encode`, with each token's place in the text."""
        if self.spellings is not None:
            return self._placed(texts, self.encode(texts, follows_cut))
        follows = np.broadcast_to(follows_cut, texts.size)
        ids = RaggedBuilder(np.uint32)
        starts = RaggedBuilder(np.int32)
        for i in range(texts.size):
            text = texts.item(i)
            reference = self._reference_after_cut if follows[i] else self._reference
            encode = functools.partial(reference.encode_with_starts, text)
            encode_after_cut = functools.partial(self._reference_after_cut.encode_with_starts, text)
            for part in encode_in_windows(text, encode, encode_after_cut):
                ids.extend_item(part.ids)
                starts.extend_item(texts.offsets[i] + part.starts)
            ids.end_item()
        starts.add_item(texts.offsets[-1:])
        places = starts.finish().values
        np.maximum.accumulate(places, out=places)  # Two windows may disagree where a normalizer removed text.
        unchanged = np.zeros(texts.size, bool)
        return Tokens(texts, ids.finish(), places, unchanged, self.boundaries, self.leading_space)

    def loosen(self, tokens: Tokens, documents: Array, characters: int) -> Tokens:
        """Tokenize some documents again in runs of so many characters, which gives them a place to cut after each.

        Byte-level tokens can straddle characters, one after another, for longer than a row.
        """
        if self.spellings is None:
            return tokens
        ids = RaggedBuilder(np.uint32)
        chosen = set(documents.tolist())
        for i in range(tokens.ids.size):
            loose = self._encode_in_runs(tokens.texts.item(i), characters) if i in chosen else None
            ids.add_item(tokens.ids.item(i) if loose is None else loose)
            del loose
        return self._placed(tokens.texts, ids.finish())._replace(changed=tokens.changed)

    def _encode_in_runs(self, text: Array, characters: int) -> Array | None:
        """None if the runs' ids do not spell all of the text."""
        ids = RaggedBuilder(np.uint32)
        done = 0
        while done < len(text):
            block = text[done : done + max(_BLOCK_BYTES, 2 * LONGEST_CHARACTER * characters)]
            edges = np.flatnonzero(starts_character(block))[::characters]
            if done + len(block) == len(text):
                edges = np.append(edges, len(block))
            runs = Ragged(block[: edges[-1]], np.ascontiguousarray(edges))
            found, is_intact = self.encode_fragments(runs, follows_cut=done + edges[:-1] > 0)
            if not is_intact.all():
                return None
            ids.extend_item(found.values)
            done += edges[-1]
        return ids.finish().values

    def _placed(self, texts: Ragged, ids: Ragged) -> Tokens:
        """Place the tokens by their widths. A text that the ids do not spell is replaced by what they do spell."""
        assert self.spellings is not None and self._widths is not None
        starts, surplus = place_tokens(texts, ids, self._widths)
        has_implicit_space = (surplus == 1) & self.leading_space
        doubtful = (surplus != 0) & ~has_implicit_space
        if self._least_changeable_byte is not None:
            doubtful |= misspelled(texts, ids, self.spellings, self._least_changeable_byte)
        changed = np.zeros(texts.size, bool)
        if doubtful.any():
            del starts  # It is as large as the ids.
            texts, ids, changed = self._respell(texts, ids, np.flatnonzero(doubtful))
            starts, _ = place_tokens(texts, ids, self._widths)
        return Tokens(texts, ids, starts, changed, self.boundaries, self.leading_space)

    def _respell(self, texts: Ragged, ids: Ragged, documents: Array) -> tuple[Ragged, Ragged, Array]:
        """The batch with these documents as their ids spell them, and which of its texts that has changed."""
        new_texts = {}
        new_ids = {}
        for i in documents.tolist():
            text = texts.item(i)
            spelled = np.frombuffer(self.spell(ids.item(i)), np.uint8)
            if self.leading_space and _indent(spelled) > _indent(text):
                spelled = spelled[1:]
            if not _is_utf8(spelled):  # The vocabulary lacks a byte of some character.
                spelled = spelled[:0]
                new_ids[i] = ids.values[:0]
            if not np.array_equal(spelled, text):
                new_texts[i] = spelled
        changed = np.zeros(texts.size, bool)
        changed[list(new_texts)] = True
        return replace_items(texts, new_texts), replace_items(ids, new_ids), changed


def _probes(spec: Json) -> list[str]:
    """Texts on which the engines are compared before a run."""
    added = [token["content"] for token in spec["added_tokens"]]
    del added[_PROBED_TOKENS:-_PROBED_TOKENS]
    return [*_PROBES, "".join(added), " x ".join(added), " ".join(reversed(added))]


def _equal(first: Ragged, second: Ragged) -> bool:
    return np.array_equal(first.values, second.values) and np.array_equal(first.offsets, second.offsets)


def _indent(text: Array) -> int:
    is_space = text == ord(" ")
    return len(text) if is_space.all() else int(is_space.argmin())


def _is_utf8(data: Array) -> bool:
    try:
        to_strings(Ragged(data, np.array([0, len(data)]))).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _sample(texts: Ragged, count: int) -> Ragged:
    """The start of the bytes, and up to `count - 1` more stretches that are spread evenly over them."""
    data = texts.values
    places = [0]
    for i in range(1, min(count, len(data) // _SAMPLE_BYTES)):
        places.append(int(len(data) * (i + 0.5) / count))
    return from_texts(data[at : at + _SAMPLE_BYTES].tobytes().decode(errors="ignore") for at in places)

"""Teach a left-to-right model Qwen's prefix-first format, to stand in for one that was pretrained on infilling.

Ordinary fine-tuning is too slow for a CPU: a row shows the jump from the suffix back to the cursor only once, and one
true token says little. So the stand-in is distilled. The original reads code from left to right, and the stand-in
learns to have the same hidden states and predictions at the same places of the text, but from an editor's request. It
learns to read past the suffix, to go on from inside a token and to stop at the end of the line. It learns no use for
the suffix.
"""

import bisect
import copy
import itertools
import multiprocessing
import random
import re
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import transformers

from datakit.arrays.ragged import from_texts
from datakit.examples.editor.cursors import choose_cursors
from datakit.examples.editor.requests import Snippet
from datakit.examples.prompts import Prompter

_SHORTEST_FILE = 1500
_CURSOR_LINES = 6  # A step's cursors are in the last lines of its prefix.
_FEWEST_CURSORS = 12
_MIDDLE_TOKENS = (1, 2, 14)  # A middle is cut to one of these lengths, since its first tokens are the hard ones.
_LONGEST_SKIP = 100  # Positions that are left out in a suffix. It then seems long, at no cost.
_COMMENT = re.compile(r'^\s*([*/#]|""")', re.MULTILINE)

_TRAINED = re.compile(r"self_attn|layers\.(0|1|27|28|29)\.mlp")  # The outer layers deal with how the text is spelled.
_MATCHED_LAYERS = 26  # The later ones must differ: the stand-in writes other tokens for the same text.
_OTHER_PREDICTIONS = 32  # Of the prefix and the suffixes, in a step. They keep it a language model there.
_LIKELY_TOKENS = 48
_LR = 3e-3
_SENTINEL_LR = 1e-2
_WARMUP_STEPS = 16
_REPORT_EVERY = 25

Part = Literal["prefix", "suffix sentinel", "suffix", "middle"]


class Sizes(NamedTuple):
    """In tokens."""

    snippet: int
    prefix: int
    suffix: int
    tree: int


class Target(NamedTuple):
    """A token of the stand-in, and where it stands among the original's tokens."""

    node: int
    part: Part
    original: int  # The last of the original's tokens that is complete here.
    typed: str  # What is there of the next one.
    weight: float


class RequestTree:
    """Many requests in the same lines of code, with their middles. What they start with in common is there once."""

    def __init__(self, original_ids: list[int]) -> None:
        self.original_ids = original_ids
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.targets: list[Target] = []
        self._nodes: dict[tuple[int, int], int] = {}  # By the parent and the id.

    def add(self, ids: Sequence[int], positions: Sequence[int]) -> Iterator[tuple[int, int]]:
        """Yields each new node, with its place in `ids`."""
        node = -1
        for place, number in enumerate(ids):
            node = self._nodes.setdefault((node, number), len(self.ids))
            if node == len(self.ids):
                self.ids.append(number)
                self.positions.append(positions[place])
                yield node, place

    def attention_mask(self) -> torch.Tensor:
        mask = torch.eye(len(self.ids), dtype=torch.bool)
        for (parent, _), node in self._nodes.items():
            if parent >= 0:
                mask[node] |= mask[parent]
        return mask[None, None]


class Lessons:
    """Draws request trees from code, and says what the stand-in should predict in them."""

    def __init__(self, model: str, texts: Sequence[str]) -> None:
        self.prompter = Prompter(model, "qwen")
        self.sentinels = [self.prompter.tokenizer.vocab[f"<|fim_{name}|>"] for name in ("prefix", "suffix", "middle")]
        (self.line_break,) = self.prompter.encode("\n")
        # In ASCII a byte is a character.
        self.texts = [text for text in texts if text.isascii() and "\r" not in text and len(text) > _SHORTEST_FILE]
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self._spellings: list[str] = tokenizer.batch_decode([[number] for number in range(len(tokenizer))])
        self._by_spelling = sorted(range(len(tokenizer)), key=self._spellings.__getitem__)
        self._line_ends = [*self._longer_than("\n"), self.line_break]

    def draw(self, rng: random.Random, sizes: Sizes, skip_share: float) -> RequestTree:
        text, cursors, snippets = self._draw_code(rng, sizes)
        head = self.prompter.editor_prompt("", "", snippets)[:-2]  # Up to the prefix's sentinel.
        body = self.prompter.encode(text)
        edges = self._offsets(0, body)
        tree = RequestTree([*head[:-1], self.line_break, *body])
        for cursor in cursors:
            line_end = text.index("\n", cursor)
            suffix = self._whole_lines(text[line_end:], rng.randint(1, sizes.suffix))
            prompt = self.prompter.editor_prompt(text[:cursor], suffix, snippets)
            middle = self.prompter.encode(text[cursor:line_end])[: rng.choice(_MIDDLE_TOKENS)]
            cut = prompt.index(self.sentinels[1])
            ids = prompt + middle
            skip = rng.randrange(_LONGEST_SKIP) if rng.random() < skip_share else 0
            positions = [place + skip * (place > cut + 1) for place in range(len(ids))]
            offsets = [
                *[0] * (len(head) - 1),
                *self._offsets(0, prompt[len(head) : cut]),
                *self._offsets(line_end, prompt[cut + 1 : -1]),
                *self._offsets(cursor, middle),
            ]
            for node, place in tree.add(ids, positions):
                owed: list[tuple[Part, int]] = [("middle" if place >= len(prompt) - 1 else "suffix", offsets[place])]
                if place < cut:
                    owed = [("prefix", offsets[place])] if place >= len(head) - 1 else []
                elif place == cut:  # It is next to the cursor, so it can pass on what the middle needs.
                    owed.append(("suffix sentinel", cursor))
                for part, offset in owed:
                    whole = bisect.bisect_right(edges, offset) - 1
                    weight = 3.0 if place == len(prompt) - 1 else 1.0
                    tree.targets.append(Target(node, part, len(head) - 1 + whole, text[edges[whole] : offset], weight))
            if len(tree.ids) >= sizes.tree:
                break
        return tree

    def prediction(self, logits: torch.Tensor, target: Target) -> torch.Tensor:
        """The original's chances for the next token, without what is typed of it. A middle stops at a line's end."""
        if target.typed:
            allowed = self._longer_than(target.typed)
            likely = logits[allowed].softmax(-1).topk(min(_LIKELY_TOKENS, len(allowed)))
            rests = [self._spellings[allowed[index]].removeprefix(target.typed) for index in likely.indices.tolist()]
            firsts = torch.tensor([self.prompter.encode(rest)[0] for rest in rests])
            chances = torch.zeros_like(logits).index_add_(0, firsts, likely.values / likely.values.sum())
        else:
            chances = logits.softmax(-1)
        if target.part == "middle":
            chances[self.prompter.tokenizer.eos_id] += chances[self._line_ends].sum()
            chances[self._line_ends] = 0
        return chances

    def _draw_code(self, rng: random.Random, sizes: Sizes) -> tuple[str, list[int], list[Snippet]]:
        """Lines that are mostly code, cursors in them as the editor preset draws them, and the file's earlier lines."""
        while True:
            file = rng.choice(self.texts)
            start = file.rfind("\n", 0, rng.randrange(len(file))) + 1
            before = self._whole_lines(file[start:], sizes.prefix)
            lines = before.splitlines(keepends=True)[1:][-_CURSOR_LINES:]
            near = "".join(lines).encode()
            if len(lines) < 3 or len(_COMMENT.findall(before)) > before.count("\n") / 4:
                continue
            keys = np.array([rng.getrandbits(64) for _ in range(2 * _FEWEST_CURSORS)], np.uint64)
            starts = choose_cursors(from_texts([near] * len(keys)), keys, np.ones(len(keys), bool)).starts
            cursors = sorted({len(before) - len(near) + start % len(near) for start in starts.tolist()})
            if len(cursors) >= _FEWEST_CURSORS:
                snippet = self._whole_lines(file[file.rfind("\n", 0, rng.randint(0, start)) + 1 : start], sizes.snippet)
                text = self._whole_lines(file[start:], sizes.prefix + sizes.suffix)
                return text, rng.sample(cursors, len(cursors)), [Snippet("other", snippet)] if snippet else []

    def _whole_lines(self, text: str, tokens: int) -> str:
        end = self._offsets(0, self.prompter.encode(text[: 20 * tokens])[:tokens])[-1]
        return text[: text.rfind("\n", 0, end) + 1]

    def _offsets(self, start: int, ids: Sequence[int]) -> list[int]:
        """Where the text stands before the first id, and after each."""
        return list(itertools.accumulate((len(self._spellings[number]) for number in ids), initial=start))

    def _longer_than(self, typed: str) -> list[int]:
        first = bisect.bisect_right(self._by_spelling, typed, key=self._spellings.__getitem__)
        end = bisect.bisect_left(self._by_spelling, typed + "\x7f", key=self._spellings.__getitem__)
        return self._by_spelling[first:end]


class WhitenedAdam:
    """Adam for a linear layer, as if its inputs were white. Learning about a sentinel then disturbs little."""

    def __init__(self, weight: torch.Tensor, inputs: torch.Tensor) -> None:
        covariance = inputs.T @ inputs / len(inputs)
        self.weight = weight
        self._inverse = torch.linalg.inv(covariance + 0.05 * covariance.diag().mean() * torch.eye(len(covariance)))
        self._scale = float(((weight @ covariance) * weight).mean(1).median().sqrt())
        self._mean = torch.zeros_like(weight)
        self._square = torch.zeros(len(weight), 1)
        self._steps = 0

    @torch.no_grad()
    def step(self, lr: float) -> None:
        self._steps += 1
        whitened = self.weight.grad @ self._inverse
        self._mean.lerp_(whitened, 0.1)
        self._square.lerp_((whitened * self.weight.grad).mean(1, keepdim=True), 0.02)
        square = (self._square + 0.1 * self._square.mean()) / (1 - 0.98**self._steps) + 1e-20
        self.weight.addcmul_(self._mean, square.rsqrt(), value=-lr * self._scale / (1 - 0.9**self._steps))
        self.weight.grad = None


class Distillation:
    def __init__(self, model: str, texts: Sequence[str]) -> None:
        torch.manual_seed(0)
        self._lessons = Lessons(model, texts)
        self._original = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self._original.requires_grad_(False)
        self._stand_in = copy.deepcopy(self._original)
        self._table = self._original.get_input_embeddings().weight
        self._sentinels = self._table.mean(0) + torch.randn(3, self._table.shape[1]) * self._table.std(0)
        self._sentinels[0] = self._table[self._lessons.line_break] / 2  # As the original reads it, but less likely.
        self._optimizers = self._make_optimizers()

    def _make_optimizers(self) -> list[WhitenedAdam]:
        optimizers = []

        def make(layer: Any, inputs: tuple[torch.Tensor], _: Any) -> None:
            # The states of a text's first tokens are huge, and unlike all others.
            optimizers.append(WhitenedAdam(layer.weight, inputs[0][:, 2:].flatten(0, 1)))

        rng = random.Random(0)
        encoded = (self._lessons.prompter.encode(text[len(text) // 3 :][:2000]) for text in self._lessons.texts)
        sample = rng.choices([ids[:96] for ids in encoded if len(ids) >= 96], k=24)
        layers = [layer for name, layer in self._stand_in.named_modules() if _TRAINED.search(name)]
        hooks = [layer.register_forward_hook(make) for layer in layers if isinstance(layer, torch.nn.Linear)]
        self._stand_in.model(torch.tensor(sample), use_cache=False)
        for hook in hooks:
            hook.remove()
        return optimizers

    def train(self, steps: int, workers: int) -> None:
        """Each worker has one thread. They change the same weights without waiting, so only one is repeatable."""
        for weight in (self._sentinels, *(optimizer.weight for optimizer in self._optimizers)):
            weight.share_memory_().requires_grad_(True)
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=self._work, args=(steps // workers, seed)) for seed in range(workers)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        if any(process.exitcode for process in processes):
            sys.exit("The stand-in's training failed.")

    def _work(self, steps: int, seed: int) -> None:
        """The suffixes grow. In the second half some prompts are long, and have a snippet."""
        rng = random.Random(seed)
        adam = torch.optim.Adam([self._sentinels], betas=(0.9, 0.98))
        losses = []
        for step in range(steps):
            done = step / steps
            sizes = Sizes(snippet=0, prefix=rng.randint(60, 110), suffix=min(12 + int(50 * done), 36), tree=400)
            if done > 0.5 and rng.random() < 0.15:
                sizes = Sizes(snippet=rng.choice([0, 110]), prefix=220, suffix=110, tree=650)
            loss, first_token = self._loss(self._lessons.draw(rng, sizes, skip_share=0.2 * (done > 0.3)), rng)
            loss.backward()
            torch.nn.utils.clip_grad_norm_([self._sentinels, *(each.weight for each in self._optimizers)], 1.0)
            rate = min((step + 1) / _WARMUP_STEPS, 1, (1 - done) / 0.7)
            for optimizer in self._optimizers:
                optimizer.step(_LR * rate)
            adam.param_groups[0]["lr"] = _SENTINEL_LR * rate
            adam.step()
            adam.zero_grad()
            losses.append((loss.item(), first_token))
            if len(losses) == _REPORT_EVERY:
                whole, first = map(statistics.fmean, zip(*losses, strict=True))
                print(f"step {step + 1}/{steps}  loss {whole:.3f}  first token {first:.3f}", file=sys.stderr)
                losses.clear()

    def _loss(self, tree: RequestTree, rng: random.Random) -> tuple[torch.Tensor, float]:
        """The loss, and for the log the divergence at the first tokens of the middles."""
        ids = torch.tensor(tree.ids)
        known = len(self._table)
        embedded = torch.where(
            ids[:, None] < known, self._table[ids.clamp(max=known - 1)], self._sentinels[(ids - known).clamp(min=0)]
        )
        theirs = _states(self._original, input_ids=torch.tensor([tree.original_ids]))
        ours = _states(
            self._stand_in,
            inputs_embeds=embedded[None],
            position_ids=torch.tensor([tree.positions]),
            attention_mask=tree.attention_mask(),
        )
        variance = theirs[:_MATCHED_LAYERS, 2:].var(1, keepdim=True)

        def distance(*parts: Part) -> torch.Tensor:
            """Inside a word, the original has no state to compare with."""
            own = [target for target in tree.targets if target.part in parts and not target.typed.strip()]
            difference = (
                ours[:_MATCHED_LAYERS, [t.node for t in own]] - theirs[:_MATCHED_LAYERS, [t.original for t in own]]
            )
            return (difference**2 / variance).mean()

        middles = [target for target in tree.targets if target.part == "middle"]
        others = [target for target in tree.targets if target.part in ("prefix", "suffix")]
        chosen = middles + rng.sample(others, min(len(others), _OTHER_PREDICTIONS))
        logits = self._original.lm_head(theirs[-1, [target.original for target in chosen]])
        wanted = torch.stack([self._lessons.prediction(*pair) for pair in zip(logits, chosen, strict=True)])
        last = ours[-1, [target.node for target in chosen]]
        predicted = torch.cat([last @ self._table.T, last @ self._sentinels.T], dim=1).log_softmax(-1)[:, :known]
        divergences = torch.nn.functional.kl_div(predicted, wanted, reduction="none").sum(1)
        in_middles, elsewhere = divergences[: len(middles)], divergences[len(middles) :]
        weights = torch.tensor([target.weight for target in middles])
        loss = in_middles @ weights / weights.sum() + 0.3 * elsewhere.mean()
        loss += 2 * distance("middle", "suffix sentinel") + distance("prefix")
        return loss, in_middles[weights > 1].mean().item()

    @torch.no_grad()
    def save(self, folder: Path) -> None:
        self._stand_in.resize_token_embeddings(len(self._table) + len(self._sentinels), mean_resizing=False)
        self._stand_in.get_input_embeddings().weight[len(self._table) :] = self._sentinels
        self._stand_in.save_pretrained(folder)
        self._lessons.prompter.tokenizer.save(str(folder))


def _states(model: Any, **inputs: torch.Tensor) -> torch.Tensor:
    """The output of each layer, as [layer, token, width]."""
    return torch.cat(model.model(**inputs, output_hidden_states=True, use_cache=False).hidden_states[1:])

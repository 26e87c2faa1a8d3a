"""Tiny shards and models, a launcher, and the losses that a plain PyTorch loop gives: for every trainer's tests.

torch and transformers are imported only where they are used.
"""

import contextlib
import json
import math
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

from datakit import Loader, trainers
from tests.loading.support import write_output
from tests.trainers.forking import Forked, loopback_library

VOCAB = 96
SEQ_LEN = 32
EOS = "<|endoftext|>"

# Every part of the optimizer has an effect here: the rate moves, the decay is strong, and clipping binds.
SETTINGS = {
    "steps": 8,
    "global_batch_size": 8,
    "micro_batch_size": 2,
    "lr": 1e-2,
    "final_lr": 1e-3,
    "warmup_steps": 2,
    "schedule": "cosine",
    "weight_decay": 0.5,
    "max_grad_norm": 0.5,
    "precision": "fp32",
    "seed": 3,
}


def write_tokenizer(folder, added=(), prefix="w"):
    """Words `w1`... as ids 1 to VOCAB - 1, after the end-of-text token. Opens with AutoTokenizer."""
    vocab = {EOS: 0} | {f"{prefix}{i}": i for i in range(1, VOCAB)}
    tokenizer = Tokenizer(models.WordLevel(vocab, EOS))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([EOS, *added])
    Path(folder).mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))


def make_data(
    folder, *, rows=44, validation_rows=7, labels=True, added=(), seed=0, seq_len=SEQ_LEN, prefix="w", kind="packed"
):
    """Packed rows of counting sequences, which a model can learn. With `labels`, as chats, their counts are uneven."""
    rng = random.Random(seed)

    def row():
        examples = []
        room = rng.choice([6, 20, seq_len, seq_len])
        while room >= 3:
            size = rng.randint(3, room)
            first = rng.randrange(12)
            ids = [1 + (first + i) % 12 for i in range(size - 1)] + [0]
            ids[rng.randrange(size - 1)] = rng.randrange(VOCAB if added else 1, VOCAB + len(added))
            untrained = rng.choice([0, size // 2, size - 1])
            examples.append((ids, [-100] * untrained + ids[untrained:]))
            room -= size
        return examples if kind == "packed" else examples[:1]

    splits = {"train": [row() for _ in range(rows)]}
    if validation_rows:
        splits["validation"] = [row() for _ in range(validation_rows)]
    write_tokenizer(Path(folder, "tokenizer"), added, prefix)
    return write_output(
        folder, splits, seq_len, kind=kind, labels=labels, vocab_size=VOCAB + len(added), added=list(added)
    )


def make_model(folder, architecture="llama", **changes):
    """A saved two-layer model without dropout, with its tokenizer. `architecture` is a transformers model type."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    own = {
        "llama": {"intermediate_size": 64, "num_key_value_heads": 2, "max_position_embeddings": 64},
        "gpt_neox": {"intermediate_size": 64, "max_position_embeddings": 64},
        "gpt2": {"n_positions": 64, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    }.get(architecture, {})
    # Weights this large make attention matter, so that a leak between examples shows in the loss.
    common = {"vocab_size": VOCAB, "bos_token_id": None, "eos_token_id": 0, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **(sizes | own | common | changes))
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    write_tokenizer(folder)
    return str(folder)


def mean_loss(model, batches):
    """The mean over all trained tokens, with each example run alone."""
    import torch

    total = 0.0
    count = 0
    for batch in batches:
        for ids, labels, segments in zip(batch["input_ids"], batch["labels"], batch["segment_ids"], strict=True):
            for segment in range(1, segments.max() + 1):
                logits = model(torch.tensor(ids[segments == segment])[None]).logits[0, :-1]
                wanted = torch.tensor(labels[segments == segment])[1:]
                total = total + torch.nn.functional.cross_entropy(logits.float(), wanted, reduction="sum")
                count += int((wanted != -100).sum())
    return total / count


def validation_loss(model_folder, data):
    """What a saved model scores on the validation split, to compare with a run's last `eval_loss`."""
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
        return float(mean_loss(model, Loader(data, "validation", 1).evaluation()))


def reference(model_folder, data, **changes):
    """Each step's `loss`, `grad_norm` and `lr` from a plain loop over the unpacked examples, under SETTINGS."""
    return reference_stages(model_folder, (data, changes))[0]


def reference_stages(model_folder, *stages, optimizer_class=None):
    """The same for each (data, changes) in turn, with one model and one optimizer."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32).train()
    optimizer = (optimizer_class or torch.optim.AdamW)([{"params": [parameter]} for parameter in model.parameters()])
    return [_plain_loop(model, optimizer, data, SETTINGS | changes) for data, changes in stages]


def _plain_loop(model, optimizer, data, s):
    import torch

    for group in optimizer.param_groups:
        group["weight_decay"] = s["weight_decay"] if group["params"][0].ndim > 1 else 0
    loader = Loader(data, global_batch_size=s["global_batch_size"], seed=s["seed"])
    if "continue_from" in s:
        loader.continue_from(s["continue_from"])
    lines = []
    for step in range(1, s["steps"] + 1):
        done = (step - s["warmup_steps"]) / (s["steps"] - s["warmup_steps"])
        left = {"constant": 1, "linear": 1 - done, "cosine": math.cos(done * math.pi / 2) ** 2}[s["schedule"]]
        lr = s["lr"] * step / s["warmup_steps"] if done < 0 else s["lr"] * left + s["final_lr"] * (1 - left)
        for group in optimizer.param_groups:
            group["lr"] = lr
        loss = mean_loss(model, [loader.batch(step - 1)])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), s["max_grad_norm"])
        optimizer.step()
        optimizer.zero_grad()
        lines.append({"step": step, "loss": loss.item(), "grad_norm": norm.item(), "lr": lr})
    return lines


def flags(**settings):
    """Command-line words. None leaves a setting out, and a list repeats it."""
    words = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            for item in value if isinstance(value, list) else [value]:
                words += [f"--{flag}", str(item)]
    return words


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun(ranks):
    """The words that come before `-m MODULE`."""
    address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *address]


def metrics(out):
    path = Path(out, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def column(lines, name="loss"):
    return [line[name] for line in lines]


class Launch(contextlib.AbstractContextManager):
    """A trainer in real processes, under SETTINGS and `settings`. Leaving the `with` block kills what is left of it.

    Without a `launcher` (the words before `-m`) or another `python`, the ranks are forked with the variables that
    torchrun would set. That saves their imports, and lets a test signal one rank.
    """

    def __init__(self, trainer, ranks=1, *, launcher=None, python=None, module=None, words=None, env=None, **settings):
        self.out = settings["out"]
        self._log = tempfile.NamedTemporaryFile("ab+")  # noqa: SIM115
        module = module or f"datakit.trainers.{trainer}"
        words = words or flags(**(SETTINGS | settings))
        path = os.pathsep.join([os.path.dirname(python or sys.executable), os.environ["PATH"]])
        base = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PATH": path, "LD_PRELOAD": loopback_library()} | (env or {})
        if launcher or python:
            start = launcher or [python]
            command = [*start, *(["-m"] if start[-1] != "--module" else []), module, *words]
            self.processes = [subprocess.Popen(command, env=base, stdout=self._log, stderr=subprocess.STDOUT)]
            return
        group = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "MASTER_PORT": str(free_port())}
        own = [group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)] if ranks > 1 else [{}]
        self.processes = [Forked(module, words, base | extra, self._log.name) for extra in own]

    @property
    def output(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    def wait_until(self, condition, timeout=900):
        deadline = time.monotonic() + timeout
        while True:
            failed = any(process.poll() for process in self.processes)
            over = all(process.poll() is not None for process in self.processes)
            if condition():
                return
            assert not failed and not over and time.monotonic() < deadline, self.output
            time.sleep(0.005)

    def wait_for_step(self, step):
        self.wait_until(lambda: len(metrics(self.out)) >= step)

    def finish(self, status=0):
        """Wait for all ranks to exit with this status. Returns what they printed."""
        if status == 0:
            self.wait_until(lambda: all(process.poll() == 0 for process in self.processes))
        assert [process.wait(900) for process in self.processes] == [status] * len(self.processes), self.output
        return self.output

    def kill(self):
        """SIGKILL for these processes and those that they started."""
        import psutil

        for process in self.processes:
            if process.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    for child in psutil.Process(process.pid).children(recursive=True):
                        child.kill()
                process.kill()
        for process in self.processes:
            process.wait()

    def __exit__(self, *_):
        self.kill()
        self._log.close()


def train(trainer, ranks=1, **settings):
    """Run to the end, check that all ranks joined, and return the metrics."""
    with Launch(trainer, ranks, **settings) as launch:
        assert f"world size {ranks}," in launch.finish()
    return metrics(settings["out"])


def train_here(trainer="ddp", **settings):
    """One rank inside this process. Returns the metrics."""
    trainers.train(trainer, **(SETTINGS | settings))
    return metrics(settings["out"])


def after_step(monkeypatch, action):
    """Call `action(run)` whenever a trainer in this process has ended a step."""
    from datakit.trainers.run import Run

    log = Run.log

    def log_and_act(run, *values):
        log(run, *values)
        action(run)

    monkeypatch.setattr(Run, "log", log_and_act)


def watch_probe(monkeypatch):
    """A list that gets the PackedLoss of each run in this process."""
    from datakit.trainers import probe

    losses = []
    original = probe.probe

    def noting(loss, *arguments, **options):
        original(loss, *arguments, **options)
        losses.append(loss)

    monkeypatch.setattr(probe, "probe", noting)
    return losses


def checkpoint_weights(checkpoint):
    from datakit.trainers.plan import load_config
    from datakit.trainers.weights import open_as_model

    return open_as_model(str(checkpoint), load_config(str(checkpoint))).state_dict()


def assert_same(lines, expected, tolerance=1e-3):
    """The same steps, with the same losses and gradient norms. Adam hides a wrongly scaled gradient from the loss."""
    assert column(lines, "step") == column(expected, "step")
    for line, wanted in zip(lines, expected, strict=True):
        assert abs(line["loss"] - wanted["loss"]) <= tolerance, (line, wanted)
        assert math.isclose(line["grad_norm"], wanted["grad_norm"], rel_tol=10 * tolerance), (line, wanted)
        assert math.isclose(line["lr"], wanted["lr"]), (line, wanted)


# For a run that a test interrupts: it cannot end first however late the test is, and any stretch of it is comparable.
ENDLESS = {"steps": 100_000, "schedule": "constant", "lr": 1e-3, "final_lr": 1e-3, "save_every": 4}


# For a run that starts from a checkpoint: all that such a run may change is changed.
NEXT_STAGE = {"steps": 3, "global_batch_size": 4, "lr": 4e-3, "schedule": "linear", "weight_decay": 0.1, "seed": 5}


def saved_steps(out):
    return sorted(int(path.parent.name[5:]) for path in Path(out).glob("checkpoints/step-*/state.json"))


def prepare_recipe(name, *extra):
    """Run the `datakit` commands on a recipe's page in the current folder, with `extra` words after each."""
    page = (Path(__file__).parents[2] / "docs/recipes" / f"{name}.md").read_text().replace("\\\n", " ")
    commands = [line for line in page.splitlines() if line.startswith("datakit ")]
    assert commands
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    for command in commands:
        subprocess.run(["bash", "-c", f'{command} "$@"', "bash", *extra], check=True, env=os.environ | {"PATH": path})

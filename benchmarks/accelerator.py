"""Check and time the trainers on one GPU: `python -m benchmarks.accelerator`. Without a GPU it runs small on the CPU.

Each trainer and mode must give a plain loop's losses, or the exit status is 1. Then come its tokens a second, its
model FLOPs utilisation and its memory, beside those of `transformers.Trainer` and TRL. The model is a Llama with random
weights, as large as the GPU allows. Nothing is downloaded.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from benchmarks import trainer_arms as arms
from benchmarks.trainer_arms import Job, Result, apart
from datakit.wording import first_line


class Size(NamedTuple):
    gigabytes: int  # Of GPU memory that the hungriest peer needs.
    vocabulary: int
    hidden: int
    layers: int
    seq_len: int
    micro_rows: int
    steps: int

    def shape(self) -> dict[str, int]:
        heads = max(self.hidden // _HEAD_SIZE, 2)
        return {
            "vocab_size": self.vocabulary,
            "hidden_size": self.hidden,
            "intermediate_size": self.hidden * 11 // 4,
            "num_hidden_layers": self.layers,
            "num_attention_heads": heads,
            "num_key_value_heads": heads // 2,
        }


_HEAD_SIZE = 128
_SIZES = {
    "1b": Size(70, vocabulary=32768, hidden=2048, layers=20, seq_len=4096, micro_rows=3, steps=10),
    "300m": Size(20, vocabulary=32768, hidden=1024, layers=20, seq_len=2048, micro_rows=3, steps=10),
    "70m": Size(6, vocabulary=32768, hidden=512, layers=12, seq_len=1024, micro_rows=2, steps=10),
    "tiny": Size(0, vocabulary=512, hidden=32, layers=2, seq_len=128, micro_rows=2, steps=3),
}
_MICRO_BATCHES = 2
_CHARACTERS_IN_A_TOKEN = 4
_LORA_RANK = 16
_TOLERANCE = {"fp32": 1e-4, "bf16": 0.05}  # Of the loss at any step.


class Arm(NamedTuple):
    name: str
    run: Callable[..., Result]
    words: tuple[str, ...] = ()
    package: str = "torch"  # It is left out where this is not installed.


def _ours(command: str, package: str = "torch") -> Arm:
    return Arm(command, arms.run_datakit, tuple(command.split()), package)


_TRL = Arm("TRL", arms.run_trl, package="trl")
_FULL = [
    _ours("ddp"),
    _ours("ddp --compile"),
    _ours("ddp --activation-checkpointing"),
    _ours("ddp --fsdp"),
    _ours("zero --no-offload-optimizer", "deepspeed"),
    _ours("trainium"),
    Arm("transformers.Trainer", arms.run_transformers),
    _TRL,
]
_LORA = [_ours("ddp"), _ours("ddp --compile"), _TRL]


class Device(NamedTuple):
    name: str
    gigabytes: float = 0
    precision: str = "fp32"
    peak_flops: float | None = None


def find_device() -> Device:
    import torch

    from datakit.trainers.ranks import peak_flops

    if not torch.cuda.is_available():
        return Device("cpu")
    gpu = torch.cuda.get_device_properties(0)
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        return Device(gpu.name, gpu.total_memory / 1e9)
    return Device(gpu.name, gpu.total_memory / 1e9, "bf16", peak_flops(gpu.name))


def flops_of_a_token(job: Job) -> float:
    import torch
    import transformers

    from datakit.trainers.report import FlopCounter

    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(job.model))
    counter = FlopCounter(model, is_frozen=job.lora_rank > 0)
    return sum(counter.count(batch) for batch in job.batches()) / sum(job.tokens())


def compare(title: str, job: Job, contestants: list[Arm], device: Device) -> bool:
    """Print a table. Returns whether all of datakit's runs gave the plain loop's losses."""
    print(f"\n| {title} | largest difference in loss | tokens/s | utilisation | memory |\n|---|---|---|---|---|")
    flops = apart(flops_of_a_token, job)
    plain = apart(arms.run_plain, job)

    def show(name: str, verdict: str, result: Result) -> None:
        utilisation = f"{result.tokens_per_second * flops / device.peak_flops:.0%}" if device.peak_flops else "unknown"
        cells = [name, verdict, f"{result.tokens_per_second:,.0f}", utilisation, f"{result.memory / 1e9:.1f} GB"]
        print(f"| {' | '.join(cells)} |", flush=True)

    show("plain loop", f"(from {plain.losses[0]:.3f} to {plain.losses[-1]:.3f})", plain)
    failed = []
    for arm in contestants:
        if not importlib.util.find_spec(arm.package):
            print(f"| {arm.name} | left out: {arm.package} is not installed | | | |")
            continue
        try:
            result = apart(arm.run, job, *arm.words)
        except Exception as error:  # Such as a lack of memory. The other arms are still worth having.
            print(f"| {arm.name} | FAILED: {first_line(error)} | | | |", flush=True)
            failed.append(arm)
            continue
        differences = [abs(loss - wanted) for loss, wanted in zip(result.losses, plain.losses, strict=True)]
        agrees = all(difference <= _TOLERANCE[job.precision] for difference in differences)
        show(arm.name, f"{max(differences):.1e}" if agrees else f"WRONG by {max(differences):.1e}", result)
        if not agrees:
            failed.append(arm)
    return not any(arm.run is arms.run_datakit for arm in failed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=_SIZES, help="Default: the largest that fits.")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="Default: only on a GPU.")
    arguments = parser.parse_args()
    # With several in sight, `transformers.Trainer` would use them all.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    device = apart(find_device)
    name = arguments.size or next(name for name, size in _SIZES.items() if size.gigabytes <= device.gigabytes)
    size = _SIZES[name]
    compiles = device.name != "cpu" if arguments.compile is None else arguments.compile
    print(f"{device.name}, {device.precision}, a {name} Llama, micro-batches of {size.micro_rows} x {size.seq_len}")

    rows = _MICRO_BATCHES * size.micro_rows
    row_characters = size.seq_len * _CHARACTERS_IN_A_TOKEN
    with tempfile.TemporaryDirectory() as scratch:
        model = apart(arms.make_llama, f"{scratch}/model", size.shape())
        data = apart(
            arms.make_data, f"{scratch}/data", model, size.seq_len, row_characters, size.steps * rows * row_characters
        )
        job = Job(data, model, rows, size.micro_rows, size.steps, untimed_steps=2, precision=device.precision)
        agreed = []
        for title, lora_rank, contestants in ("all weights", 0, _FULL), ("LoRA", _LORA_RANK, _LORA):
            chosen = [arm for arm in contestants if compiles or "--compile" not in arm.words]
            agreed.append(compare(title, job._replace(lora_rank=lora_rank), chosen, device))
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Recipes for `ddp`, from raw data, by the commands on their pages. test_zero.py has StableLM's."""

import gzip
import json
from pathlib import Path

from transformers import pipeline

from tests.trainers.support import SETTINGS, prepare_recipe, saved_steps, train_here


def test_codeparrot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in "WANDB_X_DISABLE_STATS", "WANDB_X_DISABLE_META":  # These look at the machine and its cloud.
        monkeypatch.setenv(name, "true")
    for name in "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path))
    for part, count in ("train", 40), ("valid", 4):
        folder = Path(f"transformersbook/codeparrot-{part}")
        folder.mkdir(parents=True)
        files = [{"path": f"{i}.py", "content": f"def add_{i}(x):\n    return x + {i}\n"} for i in range(count)]
        (folder / "file-000000000000.json.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, files)).encode()))
    prepare_recipe("codeparrot", "--tokenizer", "openai-community/gpt2", "--seq-len", "32", "--workers", "1")

    smaller = {"model": "openai-community/gpt2", "model_config": ["n_layer=1", "n_embd=16", "n_head=2"]}
    smaller |= {"steps": 6, "global_batch_size": 2, "warmup_steps": 1, "lr": 0.05, "save_every": 2, "eval_every": 3}
    smaller |= {"eval_data": "datakit-out/codeparrot/valid"}
    lines = train_here(**dict.fromkeys(SETTINGS) | smaller, config="codeparrot", out="run")
    assert [line["step"] for line in lines if "eval_loss" in line] == [3, 6]
    assert lines[-1]["eval_loss"] < lines[0]["loss"] - 1
    assert saved_steps("run") == [2, 4, 6]
    assert "fp16" in Path("run/train.log").read_text()
    assert len(pipeline("text-generation", "run/final")("def add", max_new_tokens=5)[0]["generated_text"]) > 7

    import wandb

    wandb.teardown()
    (record,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    for text in "codeparrot", "grad_norm", "peak_memory_bytes", repr(lines[-1]["loss"]):
        assert text.encode() in record.read_bytes()

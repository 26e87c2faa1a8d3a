"""`zero` in real processes, against a plain PyTorch loop."""

import json
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoTokenizer

from datakit import DatakitError, Loader
from datakit.trainers.plan import ModelPlan
from datakit.trainers.weights import check_same_embeddings
from tests.trainers.many_runs import train_all
from tests.trainers.plain import STEADY, load, make, make_multimodal, plain_loop
from tests.trainers.support import (
    ENDLESS,
    SETTINGS,
    Launch,
    assert_same,
    checkpoint_weights,
    column,
    free_port,
    make_data,
    make_model,
    metrics,
    prepare_recipe,
    reference,
    saved_steps,
    train_here,
    validation_loss,
)


@pytest.fixture
def deepspeed_launcher():
    port = free_port()
    address = ["--master_addr", "127.0.0.1", "--master_port", str(port), "--hostfile", "/dev/null"]
    yield [str(Path(sys.executable).with_name("deepspeed")), "--num_gpus", "2", *address, "--module"]
    for segment in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{port}_*"):  # Its CPU ranks leave these.
        segment.unlink()


def test_two_ranks_give_the_plain_losses_across_a_kill(tiny, tmp_path, deepspeed_env, deepspeed_launcher):
    settings = tiny | ENDLESS | {"out": tmp_path, "env": deepspeed_env}
    with Launch("zero", 2, launcher=deepspeed_launcher, **settings) as launch:
        launch.wait_for_step(7)
        launch.kill()
        first = launch.output
    before, saved = metrics(tmp_path), saved_steps(tmp_path)[-1]

    steps = len(before) + 5
    with Launch("zero", 2, **settings | {"steps": steps, "micro_batch_size": 3}) as launch:
        second = launch.finish()
    for output in first, second:
        assert "world size 2," in output
        assert "ZeRO stage 2 with DeepSpeedCPUAdam" in output
    assert f"Resuming after step {saved}\n" in second
    lines = metrics(tmp_path)
    assert column(lines)[: len(before)] == pytest.approx(column(before), abs=1e-5)
    assert_same(lines, reference(tiny["model"], tiny["data"], **ENDLESS | {"steps": steps}))
    assert lines[-1]["eval_loss"] == pytest.approx(validation_loss(tmp_path / "final", tiny["data"]), abs=1e-4)

    with Launch("zero", 1, **settings) as launch:
        output = launch.finish(1)
    assert "is sharded for 2 ranks at stage 2, and this run has 1" in output
    assert "Traceback" not in output


def test_a_checkpoint_with_too_few_embeddings_is_refused(tiny, tmp_path):
    train_here(**tiny, out=tmp_path, steps=1)
    plan = ModelPlan(None, None, vocab_size=97, seq_len=32)
    with pytest.raises(DatakitError, match=r"has 96 embeddings.*Name it as --model"):
        check_same_embeddings(str(tmp_path / "checkpoints/step-00000001"), plan)


def test_stages_precisions_and_other_models_in_one_launch(tiny, tmp_path, deepspeed_env):
    other = make_data(tmp_path / "other", seed=1)
    mixture = make(tmp_path / "mixture-model", "qwen3_moe")
    multimodal = make_multimodal(tmp_path / "multimodal-model")
    checkpoint = "checkpoints/step-00000004"
    changes = {
        "stage-0": {"zero_stage": 0},
        "first": {},
        "second": {"data": other, "from_checkpoint": tmp_path / "first" / checkpoint, "micro_batch_size": 1},
        "mixture": {"model": mixture, "zero_stage": 1},
        "multimodal": {"model": multimodal, "zero_stage": 3, "activation_checkpointing": True},
        "bf16": {"precision": "bf16", "zero_stage": 3},
    }
    shared = tiny | STEADY | {"offload_optimizer": False, "tensorboard": False}
    runs = {name: shared | {"out": tmp_path / name} | own for name, own in changes.items()}
    train_all("zero", runs.values(), deepspeed_env)

    for name, run in runs.items():
        plain = load(run["model"])
        stages = [(tiny["data"], 4), (other, 4)] if name == "second" else [(tiny["data"], 4)]
        wanted = plain_loop(plain, *stages)
        assert_same(metrics(run["out"]), wanted, 0.03 if name == "bf16" else 1e-4)
        saved = checkpoint_weights(run["out"] / checkpoint)
        torch.testing.assert_close(saved, load(run["out"] / "final").state_dict(), rtol=0.01, atol=1e-6)


def test_stage_3_from_a_json_with_auto_values(tiny, tmp_path, deepspeed_env):
    config = {
        "train_batch_size": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "weight_decay": "auto"}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_param_persistence_threshold": "auto"},
    }
    (tmp_path / "ds.json").write_text(json.dumps(config))
    with Launch("zero", 2, **tiny, out=tmp_path, env=deepspeed_env, deepspeed_config=tmp_path / "ds.json") as launch:
        output = launch.finish()
    assert "world size 2," in output
    assert "ZeRO stage 3 with AdamW" in output
    lines = metrics(tmp_path)
    assert_same(lines, reference(tiny["model"], tiny["data"]))
    assert lines[-1]["eval_loss"] == pytest.approx(validation_loss(tmp_path / "final", tiny["data"]), abs=1e-4)


def test_the_stablelm_recipe_from_raw_data(tmp_path, monkeypatch, deepspeed_env):
    monkeypatch.chdir(tmp_path)
    kept = [f"Review {i}: a fine film, and I would see it again." for i in range(12)]
    Path("stanfordnlp/imdb/plain_text").mkdir(parents=True)
    for split in "train", "test", "unsupervised":
        table = pa.table({"text": [*kept, " " * 30, "Too short.", "Too long. " * 60], "label": [0] * 15})
        pq.write_table(table, f"stanfordnlp/imdb/plain_text/{split}-00000-of-00001.parquet")
    tokenizer = AutoTokenizer.from_pretrained("EleutherAI/pythia-70m")
    tokenizer.save_pretrained(make_model("neox", "gpt_neox", vocab_size=50304, max_position_embeddings=1024))
    prepare_recipe("stablelm", "--tokenizer", "neox", "--workers", "1")
    (batch,) = Loader("datakit-out/stablelm/data").evaluation()
    rows = [ids[used > 0] for ids, used in zip(batch["input_ids"], batch["segment_ids"], strict=True) if used.any()]
    assert sorted(map(tokenizer.decode, rows)) == sorted(f"{text} \n<|endoftext|>" for text in kept)

    # DeepSpeed refuses fp16 on most CPUs.
    smaller = {"model": "neox", "precision": "bf16", "lr": 1e-2, "warmup_steps": 1, "save_every": 2}
    with Launch(
        "zero", 2, **dict.fromkeys(SETTINGS) | smaller, config="stablelm", out="run", env=deepspeed_env
    ) as launch:
        output = launch.finish()
    assert "world size 2," in output
    assert "ZeRO stage 2 with DeepSpeedCPUAdam" in output
    lines = metrics("run")
    assert (len(lines), saved_steps("run")) == (6, [4, 6])
    assert lines[-1]["eval_loss"] < lines[0]["loss"] - 1
    assert Path("run/final/model.safetensors").exists()

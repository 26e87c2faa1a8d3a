"""`trainium`'s native back end on CPU ranks, against `ddp` and transformers."""

import functools
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, pipeline

from datakit import Loader
from datakit.errors import DatakitError, UsageError
from datakit.trainers.neuron import native
from datakit.trainers.settings import RECIPES
from tests.slurm import command, slurm, wait_for_job  # noqa: F401
from tests.trainers.support import (
    ENDLESS,
    NEXT_STAGE,
    SETTINGS,
    Launch,
    assert_same,
    column,
    flags,
    free_port,
    make_data,
    make_model,
    metrics,
    prepare_recipe,
    reference_stages,
    saved_steps,
    train,
    train_here,
    validation_loss,
)

one_rank = functools.partial(train_here, "trainium")


def change_config(model, **changes):
    path = Path(model, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_final_model_is_the_trained_one(out, data, tied):
    model, report = AutoModelForCausalLM.from_pretrained(out / "final", output_loading_info=True)
    assert not any(report.values()), report
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert metrics(out)[-1]["eval_loss"] == pytest.approx(validation_loss(out / "final", data), abs=1e-4)
    assert not [path for path in (out / "final").iterdir() if path.is_dir()]


@pytest.fixture(scope="module")
def killed(tiny, tmp_path_factory):
    """Tensor 2 x data 2, killed after a checkpoint and then resumed."""
    settings = tiny | ENDLESS | {"out": tmp_path_factory.mktemp("killed"), "tensor_parallel": 2}
    with Launch("trainium", 4, module="tests.trainers.neuron.watched", **settings) as launch:
        launch.wait_for_step(5)
        launch.kill()
        first = launch.output
    saved = saved_steps(settings["out"])[-1]
    with Launch("trainium", 4, **settings | {"steps": saved + 3}) as launch:
        return {"out": settings["out"], "saved": saved, "first": first, "second": launch.finish()}


def test_four_ranks_give_the_losses_of_ddp_across_a_kill(tiny, killed, tmp_path):
    for output in killed["first"], killed["second"]:
        assert "trainium on cpu: world size 4, data-parallel size 2," in output
    assert f"Resuming after step {killed['saved']}\n" in killed["second"]
    assert_same(metrics(killed["out"]), train_here(**tiny | ENDLESS | {"steps": killed["saved"] + 3}, out=tmp_path))
    assert_final_model_is_the_trained_one(killed["out"], tiny["data"], tied=False)


def test_each_rank_holds_only_its_share(tiny, killed):
    tensors = load_file(Path(tiny["model"], "model.safetensors")).values()
    matrices, norms = (sum(t.numel() for t in tensors if t.ndim == ndim) for ndim in (2, 1))
    share = matrices // 2 + norms
    ranks = sorted(map(json.loads, re.findall(r"^holds (.*)$", killed["first"], re.M)), key=lambda held: held["rank"])
    assert [held["weights"] for held in ranks] == [share // 2] * 4
    assert [held["moments"] for held in ranks] == [share] * 4
    assert all(held["all"] < 1.7 * share for held in ranks), ranks  # No other copy is about.

    rows = Loader(tiny["data"], global_batch_size=8, seed=SETTINGS["seed"]).batch(0)["input_ids"].tolist()
    assert [held["rows"] for held in ranks] == [rows[:4], rows[:4], rows[4:], rows[4:]]


def test_the_checkpoint_of_four_ranks_starts_other_runs(tiny, killed, tmp_path):
    data = make_data(tmp_path / "data", seed=1, seq_len=48)
    lines = one_rank(data=data, from_checkpoint=killed["out"], out=tmp_path / "next", **NEXT_STAGE)
    first_stage = (tiny["data"], ENDLESS | {"steps": killed["saved"] + 3})
    assert_same(lines, reference_stages(tiny["model"], first_stage, (data, NEXT_STAGE))[1])

    checkpoint = max(killed["out"].glob("checkpoints/step-*"))
    lines = train_here(data=tiny["data"], model=checkpoint, out=tmp_path / "ddp", steps=1)
    assert lines[0]["initial_eval_loss"] == pytest.approx(metrics(killed["out"])[-1]["eval_loss"], abs=1e-4)

    wider = make_data(tmp_path / "wider", added=["<a>"])
    lines = train(
        "trainium", 2, data=wider, from_checkpoint=checkpoint, out=tmp_path / "grown", tensor_parallel=2, steps=2
    )
    settings = {"data": wider, "from_checkpoint": checkpoint, "steps": 2}
    assert_same(lines, one_rank(**settings, out=tmp_path / "grown-whole"), 1e-4)
    assert_final_model_is_the_trained_one(tmp_path / "grown", wider, tied=False)
    with pytest.raises(DatakitError, match=r"has the shape.*Leave out any --model-config"):
        one_rank(data=data, from_checkpoint=checkpoint, out=tmp_path / "refused", model_config="intermediate_size=8")


def test_a_run_moves_between_layouts_with_every_option_on(tmp_path):
    """Tied embeddings with a spare row that grow to an odd size, biases, scaled rotations, a padding token."""
    data = make_data(tmp_path / "data", added=["<mask_1>", "<sep>", "<eom>"])
    rope = {"rope_type": "linear", "factor": 3.0, "rope_theta": 50.0}
    options = {"attention_bias": True, "mlp_bias": True, "rope_parameters": rope, "head_dim": 12}
    model = make_model(tmp_path / "model", tie_word_embeddings=True, vocab_size=97, **options)
    whole = AutoModelForCausalLM.from_pretrained(model)
    Path(model, "model.safetensors").unlink()
    whole.generation_config.max_new_tokens = 17
    whole.save_pretrained(model, max_shard_size="30KB")
    change_config(model, pad_token_id=5)
    out = tmp_path / "run"
    common = ENDLESS | {"data": data, "model": model, "lr": 5e-3}

    one_rank(**common | {"steps": 2}, out=out, attention="eager")
    split = {"tensor_parallel": 2, "sequence_parallel": True, "activation_checkpointing": True, "micro_batch_size": 3}
    train("trainium", 4, **common | {"steps": 5}, **split, out=out)
    assert_final_model_is_the_trained_one(out, data, tied=True)
    lines = one_rank(**common | {"steps": 7}, out=out)

    assert re.findall(r"Resuming after step (\d+)", (out / "train.log").read_text()) == ["2", "5"]
    assert_same(lines, train_here(**common | {"steps": 7}, out=tmp_path / "ddp"), tolerance=2e-4)
    assert_final_model_is_the_trained_one(out, data, tied=True)
    final = AutoModelForCausalLM.from_pretrained(out / "final")
    assert (final.config.vocab_size, final.generation_config.max_new_tokens) == (99, 17)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_narrow_precisions_follow_ddp(tiny, tmp_path, precision):
    settings = tiny | {"precision": precision, "steps": 4}
    lines = one_rank(**settings, out=tmp_path / "a")
    wide = train_here(**tiny, steps=4, out=tmp_path / "b")
    assert_same(lines, wide, tolerance=0.02)
    assert lines[0]["loss"] != pytest.approx(wide[0]["loss"], abs=1e-5)


def test_an_fp16_overflow_skips_the_step_on_every_rank(tiny, tmp_path):
    # This padding token's embedding is zero, and the first norm's gradient at zero is too large for fp16.
    model = make_model(tmp_path / "model", pad_token_id=5)
    settings = tiny | {"model": model, "precision": "fp16", "steps": 2, "warmup_steps": 0, "tensor_parallel": 2}
    lines = train("trainium", 2, **settings, out=tmp_path / "run")
    assert all(math.isfinite(line["loss"]) and not math.isfinite(line["grad_norm"] or math.nan) for line in lines)
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (model, tmp_path / "run" / "final"))
    torch.testing.assert_close(after, {name: weight.half() for name, weight in before.items()}, rtol=0, atol=0)


def test_a_damaged_checkpoint_is_refused(tiny, tmp_path):
    one_rank(**tiny, steps=1, out=tmp_path)
    (file,) = tmp_path.glob("checkpoints/step-*/shards/*.distcp")
    file.write_bytes(file.read_bytes()[:900])
    with pytest.raises(DatakitError, match=r"step-00000001: cannot be loaded .* remove it"):
        one_rank(**tiny, steps=2, out=tmp_path)


def test_what_cannot_be_split_is_refused_at_the_start(tiny, tmp_path):
    with pytest.raises(UsageError, match=r"--tensor-parallel 2 does not divide the number of ranks \(1\)"):
        one_rank(**tiny, out=tmp_path / "a", tensor_parallel=2)
    with pytest.raises(UsageError, match="is a gpt2 model"):
        one_rank(data=tiny["data"], model=make_model(tmp_path / "gpt2", "gpt2"), out=tmp_path / "b")
    assert not list(tmp_path.glob("[ab]"))


def test_a_machine_whose_neuron_devices_would_idle_is_refused(tiny, tmp_path, monkeypatch):
    (tmp_path / "neuron0").touch()
    monkeypatch.setattr(native, "NEURON_DEVICES", str(tmp_path / "neuron[0-9]*"))
    with pytest.raises(DatakitError, match=r"has Neuron devices.*--backend nxd"):
        one_rank(**tiny, out=tmp_path / "run")


def test_the_recipe_goes_from_raw_data_to_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = Path("ammarnasr/the-stack-java-clean/data")
    folder.mkdir(parents=True)
    for split, count in ("train", 40), ("valid", 4), ("test", 4):
        files = [f"class A{i} {{\n    int get() {{\n        return {i};\n    }}\n}}\n" for i in range(count)]
        pq.write_table(pa.table({"content": files}), folder / f"{split}-00000-of-00001-0123456789abcdef.parquet")
    prepare_recipe("codegen25", "--seq-len", "64", "--workers", "1")

    small = ["hidden_size=16", "intermediate_size=32", "num_hidden_layers=1", "num_attention_heads=2"]
    smaller = {"model_config": small, "tensor_parallel": 1, "steps": 6, "global_batch_size": 1, "precision": "fp32"}
    smaller |= {"lr": 0.05, "warmup_steps": 1}
    lines = one_rank(**dict.fromkeys(SETTINGS) | smaller, config="codegen25", out="run")
    assert 'Validating on the split "valid' in Path("run/train.log").read_text()
    assert lines[0]["loss"] == pytest.approx(math.log(51_200), abs=0.1)
    assert lines[-1]["eval_loss"] < lines[0]["loss"] - 1
    generate = pipeline("text-generation", "run/final")
    prompt = "int <mask_1>;<|endoftext|><sep><mask_1>"
    assert generate.model.generation_config.eos_token_id[:2] == [50_256, generate.tokenizer.vocab["<eom>"]]
    assert generate.tokenizer.tokenize(prompt)[-3:] == ["<|endoftext|>", "<sep>", "<mask_1>"]
    assert len(generate(prompt, min_new_tokens=3, max_new_tokens=3)[0]["generated_text"]) > len(prompt)


@pytest.mark.systems
def test_the_recipe_trains_under_slurm_and_saves_before_the_time_limit(tiny, tmp_path, slurm):  # noqa: F811
    out = tmp_path / "a run's $folder"
    small = ["hidden_size=32", "intermediate_size=64", "num_hidden_layers=1", "num_attention_heads=4", "vocab_size=96"]
    recipe = {"config": "codegen25", "data": tiny["data"], "out": out, "model_config": small, "global_batch_size": 2}
    recipe |= {"lr": 2e-2, "warmup_steps": 2, "micro_batch_size": 2}

    def submit(ranks, steps):
        env = slurm | {"RANKS": str(ranks), "PYTHON": sys.executable, "MASTER_PORT": str(free_port())}
        env |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        script = RECIPES.parent / "slurm" / "trainium.sbatch"
        words = flags(**recipe, steps=steps, tensor_parallel=ranks)
        return command(env, "sbatch", "--parsable", "--output", "log", script, *words, cwd=tmp_path)

    job = submit(1, 100_000)
    try:
        wait_for_job(slurm, job, until=lambda: len(metrics(out)) >= 2)
        command(slurm, "scancel", "--batch", "--signal", "USR1", job)  # What Slurm sends ahead of the time limit.
        assert wait_for_job(slurm, job) == "FAILED"
        stopped = len(metrics(out))
        assert saved_steps(out)[-1:] == [stopped], (tmp_path / "log").read_text()

        job = submit(2, stopped + 12)
        assert wait_for_job(slurm, job) == "COMPLETED", (tmp_path / "log").read_text()
    finally:
        subprocess.run(["scancel", job], env=slurm, capture_output=True)
    log = (tmp_path / "log").read_text()
    lines = metrics(out)
    assert "world size 2, data-parallel size 1, bf16" in log and f"Resuming after step {stopped}\n" in log
    assert column(lines, "step") == list(range(1, stopped + 13))
    assert lines[-1]["eval_loss"] < lines[0]["loss"] - 1
    assert lines[-1]["eval_loss"] == pytest.approx(validation_loss(out / "final", tiny["data"]), abs=0.02)

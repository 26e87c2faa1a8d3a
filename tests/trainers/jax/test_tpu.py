"""`tpu` on virtual CPU devices, in its own environment, against `ddp` and a plain PyTorch loop."""

import contextlib
import json
import os
import select
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from datakit import Loader
from tests.trainers.support import (
    ENDLESS,
    NEXT_STAGE,
    SETTINGS,
    VOCAB,
    Launch,
    assert_same,
    column,
    flags,
    free_port,
    make_data,
    make_model,
    mean_loss,
    metrics,
    reference,
    reference_stages,
    saved_steps,
    train_here,
    validation_loss,
)

pytestmark = pytest.mark.systems

ROOT = Path(__file__).parents[3]
PYTHON = str(ROOT / ".venv-tpu" / "bin" / "python")
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
SMALL = {"num_hidden_layers": 1, "intermediate_size": 64, "num_key_value_heads": 2}


def environment(devices, cache):
    assert os.path.exists(PYTHON), f"{PYTHON} is missing. `make test-systems` builds it."
    options = f"--xla_force_host_platform_device_count={devices} --xla_backend_optimization_level=0"
    return {"XLA_FLAGS": options, "COMPILE_FUNC_DIR": str(cache), "OMP_NUM_THREADS": "1"}


class Host(contextlib.AbstractContextManager):
    """A process that runs the trainer's command again and again: see host.py."""

    def __init__(self, env):
        command = [PYTHON, "-m", "tests.trainers.jax.host"]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, cwd=ROOT, env=os.environ | env, stdin=pipe, stdout=pipe, text=True)

    def start(self, leaky=False, **settings):
        print(json.dumps({"flags": flags(**SETTINGS | settings), "leaky": leaky}), file=self.process.stdin, flush=True)

    def finish(self, status=0):
        assert select.select([self.process.stdout], [], [], 900)[0], "The trainer hangs."
        line = self.process.stdout.readline()
        assert line, "The trainer crashed: see the captured stderr."
        report = SimpleNamespace(**json.loads(line))
        assert report.status == status, report.output
        return report

    def run(self, status=0, **settings):
        self.start(**settings)
        return self.finish(status)

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("compiled")


@pytest.fixture(scope="module")
def host(cache):
    with Host(environment(4, cache)) as host:
        yield host


def assert_final_has_the_trained_loss(out, data):
    assert metrics(out)[-1]["eval_loss"] == pytest.approx(validation_loss(out / "final", data), abs=1e-4)


def saved_weights(out):
    with safe_open(out / "final" / "model.safetensors", "np") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def test_four_devices_give_the_losses_of_ddp_on_packed_chats_with_tied_embeddings(host, tmp_path):
    """Shaped like Llama 3.2, with two sentinels to grow by, and a pad token that occurs in the data."""
    data = make_data(tmp_path / "data", added=["<a>", "<b>"])
    model = make_model(tmp_path / "model", tie_word_embeddings=True, rope_parameters=LLAMA3_ROPE, pad_token_id=3)
    out = tmp_path / "tpu"
    report = host.run(data=data, model=model, out=out, micro_batch_size=1)
    assert "tpu on cpu x 4 (dp=1,fsdp=4,tp=1)" in report.output
    assert report.holds == 1 / 4
    expected = train_here(data=data, model=model, out=tmp_path / "ddp")
    assert len(set(column(expected, "trained_tokens"))) > 4
    assert_same(metrics(out), expected)
    assert [line.keys() for line in metrics(out)] == [line.keys() for line in expected]
    assert_final_has_the_trained_loss(out, data)
    assert saved_weights(out) == saved_weights(tmp_path / "ddp")
    assert saved_weights(out)["model.embed_tokens.weight"] == [VOCAB + 2, 32]
    assert "lm_head.weight" not in saved_weights(out)


def test_a_killed_run_resumes_on_another_mesh_with_untied_embeddings(host, cache, tiny, tmp_path):
    settings = tiny | ENDLESS | {"out": tmp_path, "global_batch_size": 7}
    with Launch("tpu", python=PYTHON, env=environment(4, cache), **settings) as launch:
        launch.wait_for_step(6)
        launch.kill()
        assert "filled up with 1 untrained rows" in launch.output
    saved = saved_steps(tmp_path)[-1]
    steps = len(metrics(tmp_path)) + 4

    settings |= {"steps": steps, "mesh": "dp=2,tp=2"}
    report = host.run(**settings)
    assert f"Resuming after step {saved}\n" in report.output
    assert report.holds == 1 / 2
    changes = ENDLESS | {"steps": steps, "global_batch_size": 7}
    assert_same(metrics(tmp_path), reference(tiny["model"], tiny["data"], **changes))
    assert_final_has_the_trained_loss(tmp_path, tiny["data"])
    assert "lm_head.weight" in saved_weights(tmp_path)

    data = make_data(tmp_path / "data", seed=1, seq_len=48)
    host.run(data=data, from_checkpoint=tmp_path, out=tmp_path / "next", **NEXT_STAGE)
    expected = reference_stages(tiny["model"], (tiny["data"], changes), (data, NEXT_STAGE))[1]
    assert_same(metrics(tmp_path / "next"), expected)
    host.run(data=tiny["data"], model=max(tmp_path.glob("checkpoints/step-*")), out=tmp_path / "weights", steps=1)
    initial = metrics(tmp_path / "weights")[0]["initial_eval_loss"]
    assert initial == pytest.approx(metrics(tmp_path)[-1]["eval_loss"], abs=1e-4)

    for path in tmp_path.glob(f"checkpoints/step-{steps:08d}/arrays/**/d/*"):
        path.write_bytes(b"")
    assert "remove it to go on from the one before." in host.run(1, **settings).output


def test_two_hosts_each_read_their_own_rows_and_stop_together(cache, tmp_path):
    data = make_data(tmp_path / "data", rows=64, validation_rows=0, labels=False)
    model = make_model(tmp_path / "model", num_hidden_layers=1, num_key_value_heads=4)
    out = tmp_path / "out"
    address = f"127.0.0.1:{free_port()}"
    env = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address, "WORLD_SIZE": "2"}
    env |= environment(2, cache)
    settings = ENDLESS | {"data": data, "model": model, "out": out, "multi_host": True, "save_every": 0}
    with Host(env | {"RANK": "0"}) as first, Host(env | {"RANK": "1"}) as second:
        hosts = (first, second)
        deadline = time.monotonic() + 900
        for host in hosts:
            host.start(**settings)
        while len(metrics(out)) < 8:
            ended = select.select([host.process.stdout for host in hosts], [], [], 0.01)[0]
            assert not ended and time.monotonic() < deadline, [pipe.readline() for pipe in ended]
        second.process.send_signal(signal.SIGTERM)
        reports = [host.finish(143) for host in hosts]
        assert "world size 2, data-parallel size 2" in reports[0].output
        assert [report.holds for report in reports] == [1 / 4, 1 / 4]
        for rank, report in enumerate(reports):
            loader = Loader(data, global_batch_size=8, rank=rank, world_size=2, seed=SETTINGS["seed"])
            assert report.rows == [loader.batch(step)["input_ids"].tolist() for step in range(len(metrics(out)))]

        # One tensor-parallel group over both hosts: now they must read the same rows.
        stopped = len(metrics(out))
        for host in hosts:
            host.start(**settings | {"steps": stopped + 3, "mesh": "tp=4"})
        reports = [host.finish() for host in hosts]
        assert "world size 2, data-parallel size 1" in reports[0].output
        assert f"Resuming after step {stopped}\n" in reports[0].output
        for host in hosts:
            host.process.stdin.close()
        assert [host.process.wait(900) for host in hosts] == [0, 0]

    expected = reference(model, data, **ENDLESS | {"steps": stopped + 4})
    assert_same(metrics(out), expected[:-1])
    following = Loader(data, global_batch_size=8, seed=SETTINGS["seed"]).batch(stopped + 3)
    final = AutoModelForCausalLM.from_pretrained(out / "final")
    assert mean_loss(final, [following]).item() == pytest.approx(expected[-1]["loss"], abs=1e-3)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"sliding_window": 32, "head_dim": 16}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}}),
        ("qwen3", {"head_dim": 16, "attention_bias": True}),
    ],
)
def test_other_families_compute_what_transformers_does(host, tiny, tmp_path, family, changes):
    model = make_model(tmp_path / "model", family, **SMALL, **changes)
    host.run(data=tiny["data"], model=model, out=tmp_path / "out", steps=3)
    assert_same(metrics(tmp_path / "out"), reference(model, tiny["data"], steps=3))
    assert_final_has_the_trained_loss(tmp_path / "out", tiny["data"])


@pytest.mark.parametrize(
    ("family", "changes", "settings", "status", "message"),
    [
        ("llama", {}, {"mesh": "tp=4"}, 2, "tp=4 does not divide the model's 4 heads and 2 key-value heads"),
        ("llama", {}, {"mesh": "dp=3"}, 2, "does not fit the devices that JAX sees (4)"),
        ("llama", {}, {"multi_host": True}, 1, "--multi-host: cannot join the other hosts"),
        ("llama", SMALL, {"leaky": True}, 1, "lets one packed example see another"),
        ("gpt2", {}, {}, 1, "is of the type gpt2, and this trainer takes llama,"),
        ("mistral", SMALL | {"sliding_window": 16}, {}, 1, "sliding window of 16 tokens"),
    ],
)
def test_what_would_train_wrongly_is_refused(host, tiny, tmp_path, family, changes, settings, status, message):
    model = make_model(tmp_path / "model", family, **changes)
    assert message in host.run(status, data=tiny["data"], model=model, out=tmp_path / "out", **settings).output
    assert not metrics(tmp_path / "out")


# Last, because EasyDeL turns activation checkpointing on for the rest of the process.
def test_the_recipe_in_bf16_with_the_blocksparse_kernel_stays_within_two_percent(host, tiny, tmp_path):
    settings = tiny | {"from_scratch": True, "model_config": "num_hidden_layers=1"}
    recipe = {"config": "llama-chat", "precision": None, "micro_batch_size": None, "attention": "blocksparse"}
    report = host.run(**settings, **recipe, out=tmp_path / "tpu")
    assert ", bf16\n" in report.output
    assert "Attention kernel: blocksparse" in report.output
    lines = metrics(tmp_path / "tpu")
    expected = train_here(**settings, out=tmp_path / "ddp")
    assert column(lines) == pytest.approx(column(expected), rel=0.02)
    assert column(lines) != pytest.approx(column(expected), rel=1e-5)
    assert column(lines, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=0.05)

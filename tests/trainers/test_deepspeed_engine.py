"""The DeepSpeed config that the flags and a user's JSON give."""

import json

import pytest

from datakit.errors import UsageError
from datakit.trainers import zero
from datakit.trainers.deepspeed_engine import deepspeed_config
from datakit.trainers.settings import from_keywords


def settings(**keywords):
    return from_keywords(zero.Settings, {"data": "d", "model": "m", "out": "o"} | keywords)


def test_the_stablelm_recipe_offloads_stage_2():
    config = deepspeed_config(settings(config="stablelm"), 2, 4096, 3 * 10**9)
    sharding = config["zero_optimization"]
    assert (sharding["stage"], sharding["reduce_bucket_size"], sharding["allgather_bucket_size"]) == (2, 2e8, 2e8)
    assert sharding["offload_optimizer"] == {"device": "cpu", "pin_memory": True}
    assert (config["train_batch_size"], config["gradient_accumulation_steps"], config["fp16"]) == (
        2,
        1,
        {"enabled": True},
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_json_keeps_its_own_values(tmp_path, encoding):
    own = {"fp16": {"enabled": "auto", "hysteresis": 5}, "zero_optimization": {"stage": 1, "sub_group_size": "auto"}}
    (tmp_path / "ds.json").write_text(json.dumps(own), encoding)
    config = deepspeed_config(settings(deepspeed_config=tmp_path / "ds.json", precision="fp16"), 2, 8, 100)
    assert config["fp16"] == {"enabled": True, "hysteresis": 5}
    assert config["zero_optimization"].keys() == {"stage", "reduce_bucket_size", "allgather_bucket_size"}
    assert config["zero_optimization"]["stage"] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"train_batch_size": 7}', "train_batch_size is 7, but the flags make it 32"),
        ('{"bfloat16": {"enabled": true}}', "change --precision"),
        ('{"optimizer": {"params": {"lr": 0.1}}}', "change --lr"),
        ('{"scheduler": {"params": {"warmup_num_steps": 9}}}', "use --schedule"),
        ('{"optimizer": "adam"}', "optimizer must hold a JSON object"),
        ("[]", "must hold a JSON object"),
        ("{,}", "not valid JSON"),
    ],
)
def test_a_json_that_contradicts_the_flags_is_refused(tmp_path, text, message):
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        deepspeed_config(settings(deepspeed_config=tmp_path / "ds.json"), 2, 8, 100)

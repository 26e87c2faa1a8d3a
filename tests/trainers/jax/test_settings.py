"""The `tpu` flags, which need no JAX."""

import pytest

from datakit.errors import UsageError
from datakit.trainers import tpu
from datakit.trainers.settings import from_keywords


def settings(**keywords):
    return from_keywords(tpu.Settings, {"config": "llama-chat"} | keywords)


@pytest.mark.parametrize(
    ("mesh", "shape"),
    [
        ("fsdp=-1", (1, 8, 1)),
        ("tp=2", (1, 4, 2)),
        ("dp=-1", (8, 1, 1)),
        (" tp = 2, dp=-1", (4, 1, 2)),
        ("dp=2,fsdp=2,tp=2", (2, 2, 2)),
    ],
)
def test_a_mesh_uses_every_device(mesh, shape):
    assert settings(mesh=mesh).mesh_shape(8) == dict(zip(("dp", "fsdp", "tp"), shape, strict=True))


@pytest.mark.parametrize("mesh", ["fsdp=4", "tp=3", "tp=16", "dp=4,fsdp=4"])
def test_a_mesh_that_does_not_fit_is_refused(mesh):
    with pytest.raises(UsageError, match="product is 8"):
        settings(mesh=mesh).mesh_shape(8)


@pytest.mark.parametrize("mesh", ["", "1,-1,1", "sp=2", "tp=0", "tp=-2", "tp=2,tp=2", "dp=-1,tp=-1", "tp=2,", "tp=²"])
def test_a_misspelt_mesh_is_refused_before_jax_loads(mesh):
    with pytest.raises(UsageError, match="--mesh cannot be"):
        settings(mesh=mesh)


def test_fp16_is_refused():
    with pytest.raises(UsageError, match="Use bf16"):
        settings(precision="fp16")

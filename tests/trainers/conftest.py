import os

import pytest

from tests.deepspeed_kernels import deepspeed_variables
from tests.trainers import support
from tests.trainers.forking import loopback_library


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The settings that name tiny chat-like data and a tiny Llama."""
    folder = tmp_path_factory.mktemp("tiny")
    return {"data": support.make_data(folder / "data"), "model": support.make_model(folder / "model")}


@pytest.fixture(scope="module", autouse=True)
def on_loopback():
    """Only for this folder: elsewhere, tests check that datakit itself keeps to loopback."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_PRELOAD", loopback_library(), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def expected(tiny):
    """What a plain PyTorch loop gives for them."""
    return support.reference(tiny["model"], tiny["data"])


@pytest.fixture(scope="module")
def deepspeed_env():
    with deepspeed_variables() as variables:
        yield variables

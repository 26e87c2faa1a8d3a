import pytest

from tests.deepspeed_kernels import deepspeed_variables


@pytest.fixture(scope="module")
def env():
    with deepspeed_variables() as variables:
        yield variables

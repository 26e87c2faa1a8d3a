import pytest

from tests.trainers import support


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The settings that name tiny chat-like data and a tiny Llama."""
    folder = tmp_path_factory.mktemp("tiny")
    return {"data": support.make_data(folder / "data"), "model": support.make_model(folder / "model")}

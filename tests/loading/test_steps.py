"""The Loader's step and state inside torch's DataLoader and torchdata's StatefulDataLoader."""

import itertools
import pickle

import pytest
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from datakit import DatakitError, Loader
from tests.loading.support import numbered, numbers, steps, take

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork.*", "ignore:.*set_vital")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("data"), 100)


@pytest.fixture
def loader(data):
    return Loader(data, global_batch_size=4)


class Wrapped(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)

    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state):
        self.loader.load_state_dict(state)


def batches_of(dataset, workers, kind=DataLoader, context="fork", **options):
    context = context if workers else None
    return kind(dataset, batch_size=None, num_workers=workers, multiprocessing_context=context, **options)


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_the_state_is_at_the_batch_after_the_last_one_delivered(data, loader, kind, workers):
    take(loader, 2)
    batches = batches_of(loader, workers, kind)
    for step, batch in zip(range(2, 7), batches, strict=False):
        assert numbers([batch]) == steps(loader, step, step + 1)
        assert loader.state_dict()["step"] == step + 1
    assert take(batches, 4) == steps(loader, 7, 11)  # A second pass goes on.

    resumed = Loader(data, global_batch_size=4)
    resumed.load_state_dict(loader.state_dict())  # The DataLoader's iterator is gone by now.
    assert take(batches_of(resumed, 2 if workers == 0 else 0), 3) == steps(loader, 11, 14)
    assert resumed.step == 14


@pytest.mark.slow
def test_workers_that_are_spawned_are_counted(loader):
    loader.step = 3
    assert take(batches_of(loader, 1, context="spawn"), 4) == steps(loader, 3, 7)
    assert loader.step == pickle.loads(pickle.dumps(loader)).step == 7


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampler_ends_a_pass_and_setting_the_step_by_hand_does_no_harm(loader, workers):
    batches = batches_of(loader, workers, sampler=range(3))
    seen = []
    for step, batch in enumerate(itertools.chain(batches, batches), 1):
        seen += numbers([batch])
        loader.step = step
        assert loader.state_dict()["step"] == step
    assert seen == steps(loader, 6)


@pytest.mark.parametrize("wrap", [lambda loader: loader, Wrapped], ids=["plain", "wrapped"])
@pytest.mark.parametrize(("workers", "stops"), [(0, [0, 3, 4]), (3, [1, 4, 3])])
def test_a_stateful_dataloader_resumes_again_and_again(data, loader, wrap, workers, stops):
    seen = []
    state = None
    for count in [*stops, 4]:
        fresh = Loader(data, global_batch_size=4)
        fresh.step = 0 if state else 5
        batches = batches_of(wrap(fresh), workers, StatefulDataLoader)
        if state:
            batches.load_state_dict(state)
        seen += take(iter(batches), count)
        state = pickle.loads(pickle.dumps(batches.state_dict()))
    assert seen == steps(loader, 5, 5 + sum(stops) + 4)


def test_a_state_that_cannot_be_known_is_refused(data, loader):
    assert take(batches_of(Wrapped(loader), 2), 5) == steps(loader, 5)
    with pytest.raises(DatakitError, match="cannot count"):
        loader.state_dict()
    loader.step = 5
    assert loader.state_dict()["step"] == 5

    resumed = Loader(data, global_batch_size=4)
    batches = batches_of(resumed, 1, StatefulDataLoader)
    batches.load_state_dict(batches_of(loader, 1, StatefulDataLoader).state_dict())
    assert take(batches, 1) == steps(loader, 5, 6)
    with pytest.raises(DatakitError, match="cannot count"):
        resumed.state_dict()


def test_a_dataloader_that_would_repeat_or_regroup_batches_is_refused(loader):
    batches = batches_of(loader, 1, persistent_workers=True)
    take(batches, 2)
    with pytest.raises(DatakitError, match="keep to one pass"):
        take(batches, 2)
    with pytest.raises(DatakitError, match="batch_size=None"):
        next(iter(DataLoader(loader)))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_state_goes_through_a_distributed_checkpoint_as_torchtitan_saves_it(data, tmp_path):
    mix = {data: 1, numbered(tmp_path / "other", 9, first=200): 1}
    first = Loader(mix, global_batch_size=4)
    take(first, 3)
    second = Loader(mix, global_batch_size=4)
    second.continue_from(first.state_dict())
    take(second, 2)
    dcp.save({"dataloader": second}, checkpoint_id=tmp_path / "checkpoint")
    resumed = Loader(mix, global_batch_size=4)
    dcp.load({"dataloader": resumed}, checkpoint_id=tmp_path / "checkpoint")
    assert take(resumed, 2) == steps(first, 5, 7)

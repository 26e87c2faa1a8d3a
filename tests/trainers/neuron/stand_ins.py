"""neuronx-distributed and torch-xla for one CPU rank, where no layer is split. They test only datakit's own code."""

from types import SimpleNamespace

import torch
from torch.utils.checkpoint import checkpoint

from datakit.trainers import ranks
from datakit.trainers.neuron import nxd


class Zero1(torch.optim.AdamW):
    def __init__(self, groups, _inner, lr, betas, eps, max_norm, **_layout):
        super().__init__(groups, lr, betas, eps)
        self.max_norm = max_norm

    def step(self):
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        self.grad_norm = torch.nn.utils.clip_grad_norm_(parameters, self.max_norm)
        super().step()


def save_checkpoint(folder, tag, model, optimizer, use_xser):
    torch.save([model.state_dict(), optimizer.state_dict()], f"{folder}/{tag}")


def load_checkpoint(folder, tag, model, optimizer):
    for target, state in zip([model, optimizer], torch.load(f"{folder}/{tag}"), strict=True):
        target.load_state_dict(state)


def linear(inputs, outputs, bias, **_options):
    return torch.nn.Linear(inputs, outputs, bias)


def install(monkeypatch):
    state = SimpleNamespace(
        get_tensor_model_parallel_rank=lambda: 0,
        get_data_parallel_rank=lambda: 0,
        get_data_parallel_replica_groups=lambda: [[0]],
        get_tensor_model_parallel_replica_groups=lambda: [[0]],
    )
    layers = SimpleNamespace(
        initialize_model_parallel=lambda _size: None,
        parallel_state=state,
        grads=SimpleNamespace(allreduce_sequence_parallel_gradients=lambda _optimizer: None),
        ColumnParallelLinear=linear,
        RowParallelLinear=linear,
        ParallelEmbedding=lambda rows, width, **_options: torch.nn.Embedding(rows, width),
        parallel_cross_entropy=torch.nn.CrossEntropyLoss(reduction="none"),
    )
    library = SimpleNamespace(
        parallel_layers=layers,
        optimizer=SimpleNamespace(NeuronZero1Optimizer=Zero1),
        save_checkpoint=save_checkpoint,
        load_checkpoint=load_checkpoint,
    )
    cpu = torch.device("cpu")
    utils = SimpleNamespace(checkpoint=SimpleNamespace(checkpoint=checkpoint))
    xla = SimpleNamespace(device=lambda: cpu, sync=lambda: None, utils=utils)
    join_ranks = ranks.join_ranks
    monkeypatch.setattr(nxd, "import_libraries", lambda: (library, xla))
    monkeypatch.setattr(ranks, "join_ranks", lambda *_: join_ranks(cpu))

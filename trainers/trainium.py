"""Train a Llama on AWS Trainium, with tensor parallelism and ZeRO-1.

    torchrun --nproc-per-node 64 -m datakit.trainers.trainium --config codegen25 --tensor-parallel 4    # Trn2
    torchrun --nproc-per-node 32 -m datakit.trainers.trainium --config codegen25 --backend nxd          # Trn1

Each back end has its own loop below. The same command resumes.
"""

import os
from dataclasses import dataclass
from typing import Literal

from datakit.errors import UsageError, require
from datakit.settings import option
from datakit.trainers.settings import TorchSettings, main, with_precision

_MEMORY_ADVICE = "a higher --tensor-parallel with --sequence-parallel"


@dataclass(frozen=True)
class Settings(TorchSettings):
    backend: Literal["native", "nxd"] = option(
        "native", "native is plain PyTorch, for Trn2, Trn3, CUDA or CPUs. nxd is neuronx-distributed, for Trn1."
    )
    tensor_parallel: int = option(1, "Ranks that share one copy of the model.", low=1, recorded=False)
    sequence_parallel: bool = option(False, "Also split the tokens among them, between the layers.", recorded=False)
    attention: str | None = option(None, "sdpa or eager. Default: sdpa, or eager with --backend nxd.", recorded=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attention not in (None, "sdpa", "eager"):
            raise UsageError(f'trainium has no --attention "{self.attention}". Choose sdpa or eager.')
        if self.backend == "nxd" and self.precision == "fp16":
            raise UsageError("--backend nxd cannot train in fp16, which its layers lack. Choose --precision bf16.")
        if self.backend == "nxd" and self.compile:
            raise UsageError("--backend nxd always compiles, through XLA. Leave out --compile.")


def train(settings: Settings) -> str:
    """Returns the folder of the final model."""
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if world_size % settings.tensor_parallel:
        raise UsageError(
            f"--tensor-parallel {settings.tensor_parallel} does not divide the number of ranks ({world_size}). "
            f"Launch a multiple of {settings.tensor_parallel} ranks with torchrun, or change it."
        )
    for package in "torch", "transformers":
        require(package, "trainium")
    return train_nxd(settings) if settings.backend == "nxd" else train_native(settings)


def train_native(settings: Settings) -> str:
    # The training stack is imported here, so that --help is quick and needs none of it.
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import loss_parallel

    from datakit.loading.rows import Batch
    from datakit.trainers import model as models
    from datakit.trainers.neuron import llama, native
    from datakit.trainers.ranks import best_precision, join_ranks
    from datakit.trainers.run import Run
    from datakit.trainers.weights import load_checkpoint, save_checkpoint, save_model

    device = native.find_device()
    is_neuron = device.type == "neuron"
    settings = with_precision(settings, best_precision(device))
    ranks = join_ranks(device, "neuron" if is_neuron else None)
    ranks.data_rank //= settings.tensor_parallel
    ranks.data_size //= settings.tensor_parallel

    with Run("trainium", settings, ranks, _MEMORY_ADVICE) as run:
        llama.check_model(run.plan, settings)
        mesh = init_device_mesh(
            device.type, (ranks.data_size, settings.tensor_parallel), mesh_dim_names=("data", "tensor")
        )
        module = native.build_model(run.plan, settings, mesh, device)
        model = module.model

        groups = models.parameter_groups(model, settings.weight_decay)
        betas = (settings.beta1, settings.beta2)
        optimizer = torch.optim.AdamW(groups, betas=betas, eps=settings.eps, fused=not is_neuron)
        scaler = torch.amp.GradScaler(device.type, enabled=settings.precision == "fp16")
        if run.checkpoint:
            load_checkpoint(run.checkpoint, model, optimizer, scaler)

        def loss_of(part: dict[str, torch.Tensor]) -> torch.Tensor:
            """Under `loss_parallel`, each rank holds only its own columns of the logits."""
            logits = module(part["input_ids"], part["position_ids"])
            return torch.nn.functional.cross_entropy(logits, part["targets"].flatten(), reduction="sum").to_local()

        def evaluate(batch: Batch) -> float:
            module.eval()
            (whole,) = llama.micro_batches(batch, len(batch["labels"]), device)
            with torch.no_grad(), loss_parallel():
                loss = loss_of(whole)
            native.reshard(module)
            return float(loss)

        run.start(evaluate)
        for step in run.steps():
            torch.manual_seed(step.seed)
            module.train()
            summed_loss = torch.zeros((), device=device)
            parts = llama.micro_batches(step.batch, settings.micro_batch_size, device)
            for part in parts:
                # ZeRO-1: the weights and gradients stay whole until the last micro-batch is done.
                module.set_requires_gradient_sync(part is parts[-1])
                module.set_reshard_after_backward(part is parts[-1])
                with loss_parallel():
                    loss = loss_of(part)
                    # The copies' gradients are averaged, so this gives the mean over the global batch's tokens.
                    scaler.scale(loss * ranks.data_size / step.trained_tokens).backward()
                summed_loss += loss.detach()

            scaler.unscale_(optimizer)
            grad_norm = models.clip_gradient(model, settings.max_grad_norm)
            models.set_learning_rate(optimizer, step.learning_rate)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            run.log(summed_loss, grad_norm)

            if run.should_validate():
                run.validate(evaluate)
            if run.should_save():
                with run.saving_checkpoint() as folder:
                    save_checkpoint(folder, model, optimizer, scaler, ranks)

        if run.should_save_model():
            with run.saving_model() as folder:
                save_model(folder, model, models.DTYPES[settings.precision], ranks)
        return run.finish()


def train_nxd(settings: Settings) -> str:
    """XLA only traces the operations. It compiles and runs them at each `xla.sync()`."""
    import torch

    from datakit.loading.rows import Batch
    from datakit.trainers import model as models
    from datakit.trainers.neuron import llama, nxd
    from datakit.trainers.ranks import join_ranks
    from datakit.trainers.run import Run
    from datakit.trainers.weights import check_same_embeddings

    library, xla = nxd.import_libraries()
    layers = library.parallel_layers
    settings = with_precision(settings, "bf16")
    ranks = join_ranks(torch.device("xla"), "xla")
    device = xla.device()
    layers.initialize_model_parallel(settings.tensor_parallel)
    # Asked and not computed: on Trn1, the ranks of a group of four are not neighbours.
    ranks.data_rank = layers.parallel_state.get_data_parallel_rank()
    ranks.data_size //= settings.tensor_parallel
    is_dry_run = os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY", "0") not in ("", "0")  # Set by neuron_parallel_compile.

    with (nxd.DryRun if is_dry_run else Run)("trainium", settings, ranks, _MEMORY_ADVICE) as run:
        llama.check_model(run.plan, settings)
        loss_of = nxd.NxdLoss(library, xla, run.plan, settings)
        model = loss_of.llama.model
        optimizer = library.optimizer.NeuronZero1Optimizer(
            models.parameter_groups(model, settings.weight_decay),
            torch.optim.AdamW,
            lr=settings.lr,
            betas=(settings.beta1, settings.beta2),
            eps=settings.eps,
            max_norm=settings.max_grad_norm or torch.finfo().max,  # It measures the norm only in order to clip.
            pin_layout=False,
            sharding_groups=layers.parallel_state.get_data_parallel_replica_groups(),
            grad_norm_groups=layers.parallel_state.get_tensor_model_parallel_replica_groups(),
            use_grad_acc_hook=settings.precision != "fp32",
            higher_cc_precision=settings.precision != "fp32",
            save_master_weights=True,
        )
        xla.sync()
        if run.checkpoint and not is_dry_run:
            check_same_embeddings(run.checkpoint, run.plan)
            nxd.load_checkpoint(library, run.checkpoint, model, optimizer, ranks)
            xla.sync()

        @torch.no_grad()
        def evaluate(batch: Batch) -> float:
            (whole,) = llama.micro_batches(batch, len(batch["labels"]), device)
            loss = loss_of.eval()(**whole)
            xla.sync()
            return float(loss)

        run.start(evaluate)
        for step in run.steps():
            torch.manual_seed(step.seed)
            loss_of.train()
            models.set_learning_rate(optimizer, step.learning_rate)
            weight = torch.tensor(ranks.data_size / step.trained_tokens).to(device)  # A number would be compiled in.
            summed_loss = torch.zeros((), device=device)
            for part in llama.micro_batches(step.batch, settings.micro_batch_size, device):
                loss = loss_of(**part)
                (loss * weight).backward()
                summed_loss += loss.detach()
                xla.sync()

            layers.grads.allreduce_sequence_parallel_gradients(optimizer)
            optimizer.step()  # It averages the copies' gradients, and clips them.
            optimizer.zero_grad()
            xla.sync()
            run.log(summed_loss, optimizer.grad_norm)

            if run.should_validate():
                run.validate(evaluate)
            if run.should_save():
                with run.saving_checkpoint() as folder:
                    nxd.save_checkpoint(library, folder, model, optimizer, ranks)

        if run.should_save_model():
            with run.saving_model() as folder:
                nxd.save_model(folder, loss_of, run.skeleton, models.DTYPES[settings.precision], ranks)
        return run.finish()


if __name__ == "__main__":
    main(Settings, train, __doc__)

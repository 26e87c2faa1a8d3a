"""Train on GPUs with DeepSpeed ZeRO, which shards the training state and can keep the optimizer in CPU memory.

    deepspeed --module datakit.trainers.zero --data datakit-out/packed --model Qwen/Qwen2.5-Coder-1.5B --out run
    torchrun --nproc-per-node 8 -m datakit.trainers.zero ...

The same command resumes, on the same number of ranks. To change how it trains, copy this file and edit `train`.
"""

import os
import sys
import warnings
from dataclasses import dataclass

from datakit.errors import require
from datakit.settings import option
from datakit.trainers.settings import TorchSettings, main, with_precision


@dataclass(frozen=True)
class Settings(TorchSettings):
    zero_stage: int = option(
        2, "Shard the optimizer (1), also the gradients (2), or also the weights (3).", low=0, high=3
    )
    offload_optimizer: bool = option(True, "Keep the optimizer in pinned CPU memory, and step it with CPU Adam.")
    bucket_size: int = option(200_000_000, "Elements reduced or gathered at once.", low=1024, recorded=False)
    deepspeed_config: str | None = option(
        None, 'DeepSpeed JSON of your own. Its "auto" values are filled in from the flags.', recorded=False
    )


def train(settings: Settings) -> str:
    """Returns the folder of the final model."""
    # The training stack is imported here, so that --help is quick and needs none of it.
    for package in "torch", "transformers", "deepspeed":
        require(package, "zero")
    import deepspeed
    import torch

    from datakit.loading.rows import Batch
    from datakit.trainers import deepspeed_engine as engines
    from datakit.trainers import model as models
    from datakit.trainers.loss import PackedLoss
    from datakit.trainers.probe import probe
    from datakit.trainers.ranks import best_precision, join_ranks
    from datakit.trainers.run import Run
    from datakit.trainers.weights import check_same_embeddings, save_model

    # DeepSpeed compiles its kernels with the ninja of this environment, which may not have been activated.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    # DeepSpeed calls collectives by their older names, and stage 3 would repeat the warning at every layer.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)

    accelerator = deepspeed.get_accelerator()
    local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))
    accelerator.set_device(local_rank)
    device = torch.device(accelerator.device_name(local_rank))
    settings = with_precision(settings, best_precision(device))
    dtype = models.DTYPES[settings.precision]
    # The ranks are joined here, because without a launcher DeepSpeed would go looking for MPI.
    ranks = join_ranks(device, "gloo" if device.type == "cpu" else accelerator.communication_backend_name())

    with Run("zero", settings, ranks, _memory_advice(settings)) as run:
        hidden_size = run.skeleton.get_output_embeddings().weight.shape[1]
        config = engines.deepspeed_config(settings, ranks.world_size, hidden_size, run.skeleton.num_parameters())
        stage = config["zero_optimization"]["stage"]
        sharding = engines.Sharding(ranks.world_size, stage, text_only=True)
        if run.checkpoint:
            check_same_embeddings(run.checkpoint, run.plan)
            sharding = engines.check_sharding(run.checkpoint, ranks.world_size, stage)

        # The model has the type of --precision. The engine keeps fp32 copies of the weights, scales the loss in fp16,
        # sums the gradients of the micro-batches, and clips them.
        model = models.load_on_first_rank(run.plan, settings, dtype, ranks)
        if sharding.text_only:
            models.freeze_towers(model)
        packed_loss = PackedLoss(model, device)
        engine = engines.start_engine(packed_loss, models.parameter_groups(model, settings.weight_decay), config, dtype)
        # Stage 3 gathers a weight only for its own module's forward pass, so the output layer must be called.
        probe(packed_loss, settings, shards=ranks.world_size if stage == 3 else 1, may_fuse_head=stage < 3)
        models.wrap_layers(model, settings)
        if run.checkpoint:
            engines.load_checkpoint(run.checkpoint, engine)

        @torch.no_grad()
        def evaluate(batch: Batch) -> float:
            engine.eval()
            (whole,) = packed_loss.micro_batches(batch, len(batch["labels"]))
            return float(engine(whole))

        run.start(evaluate)
        for step in run.steps():
            torch.manual_seed(step.seed)
            engine.train()
            models.set_learning_rate(engine.optimizer, step.learning_rate)
            summed_loss = torch.zeros((), device=device)
            parts = packed_loss.micro_batches(step.batch, settings.micro_batch_size)
            for part in parts:
                loss = engine(part)
                # The engine averages over the micro-batches and the ranks, so this gives the mean over all tokens.
                engine.backward(loss * len(parts) * ranks.world_size / step.trained_tokens)
                grad_norm = engines.step_engine(engine)  # It updates the weights after the last micro-batch.
                summed_loss += loss.detach()
            run.log(summed_loss, grad_norm)

            if run.should_validate():
                run.validate(evaluate)
            if run.should_save():
                with run.saving_checkpoint() as folder:
                    engines.save_checkpoint(folder, engine, sharding)

        if run.should_save_model():
            with run.saving_model() as folder:
                save_model(folder, model, dtype, ranks, engines.gather_parameter)
        return run.finish()


def _memory_advice(settings: Settings) -> str:
    ways = [] if settings.offload_optimizer else ["--offload-optimizer"]
    if settings.zero_stage < 3:
        ways.append("--zero-stage 3")
    return ", ".join([*ways, "a lower --bucket-size"])


if __name__ == "__main__":
    main(Settings, train, __doc__)

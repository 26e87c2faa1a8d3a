"""Train on one GPU or many, with LoRA or FSDP for large models.

    python -m datakit.trainers.ddp --data datakit-out/packed --model Qwen/Qwen2.5-Coder-1.5B --out run
    torchrun --nproc-per-node 8 -m datakit.trainers.ddp ...
    accelerate launch --multi_gpu -m datakit.trainers.ddp ...

The same command resumes. To change how it trains, copy this file, edit `train`, and run the copy.
"""

import contextlib
import os
from dataclasses import dataclass

from datakit.errors import UsageError, require
from datakit.settings import option
from datakit.trainers.settings import TorchSettings, main, with_precision


@dataclass(frozen=True)
class Settings(TorchSettings):
    lora_rank: int = option(0, "Freeze the model, and train LoRA adapters of this rank. 0 trains all weights.", low=0)
    lora_alpha: int | None = option(None, "The adapters are scaled by alpha / rank. Default: twice the rank.", low=1)
    sentinel_lr_factor: float = option(
        1.0, "With LoRA, multiplies the learning rate of the sentinels' embeddings. 10 suits a short run.", low=0
    )
    fsdp: bool = option(False, "Shard the weights, the gradients and the optimizer over the ranks.", recorded=False)
    keep_best: bool = option(False, "Put the step with the lowest validation loss in OUT/final.", recorded=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora_rank and self.from_scratch:
            raise UsageError("--lora-rank would freeze the random weights of --from-scratch. Leave one of them out.")
        if self.lora_alpha and not self.lora_rank:
            raise UsageError("--lora-alpha does nothing without --lora-rank. Add that, as in --lora-rank 16.")
        if self.sentinel_lr_factor != 1 and not self.lora_rank:
            raise UsageError("--sentinel-lr-factor does nothing without --lora-rank. Add that, as in --lora-rank 16.")


def train(settings: Settings) -> str:
    """Returns the folder of the final model."""
    # The training stack is imported here, so that --help is quick and needs none of it.
    for package in "torch", "transformers", "accelerate":
        require(package, "ddp")
    import torch
    from accelerate import Accelerator, DistributedDataParallelKwargs

    from datakit.loading.rows import Batch
    from datakit.trainers import model as models
    from datakit.trainers.loss import PackedLoss
    from datakit.trainers.probe import probe
    from datakit.trainers.ranks import best_precision, join_ranks, local_device
    from datakit.trainers.run import Run
    from datakit.trainers.weights import load_checkpoint, save_checkpoint, save_model

    if settings.lora_rank:
        require("peft", "ddp")
        from datakit.trainers import lora

    _check_accelerate_config()
    device = local_device()
    settings = with_precision(settings, best_precision(device))
    dtype = models.DTYPES[settings.precision]
    ranks = join_ranks(device, needs_group=settings.fsdp)

    with Run("ddp", settings, ranks, _memory_advice(settings), settings.keep_best) as run:
        accelerator = Accelerator(
            cpu=device.type == "cpu",  # Otherwise CPU ranks each believe that they are alone.
            mixed_precision="no",  # --precision decides, whatever `accelerate config` once saved.
            kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True, broadcast_buffers=False)],
        )
        if accelerator.num_processes != ranks.world_size or ranks.world_size != int(os.environ.get("WORLD_SIZE", 1)):
            raise UsageError("The ranks do not agree on their number. Launch with torchrun, or set its variables.")

        # Trained weights are fp32, and run under autocast. With LoRA, the frozen ones have the type of --precision.
        stored_dtype = dtype if settings.lora_rank else torch.float32
        if settings.fsdp:
            model = models.load_on_first_rank(run.plan, settings, stored_dtype, ranks, lazily=not settings.lora_rank)
        else:
            model = models.load_model(run.plan, settings.seed, stored_dtype, settings.attention)
        models.freeze_towers(model)
        if settings.lora_rank:
            alpha = settings.lora_alpha or 2 * settings.lora_rank
            adapter = lora.add_lora(model, run.plan, settings.lora_rank, alpha, settings.seed)

        packed_loss = PackedLoss(model, device, dtype)
        if settings.fsdp:
            models.shard(packed_loss, model, device, dtype, stored_dtype)
        else:
            model.to(device)
        probe(packed_loss, settings, shards=ranks.world_size if settings.fsdp else 1)
        models.wrap_layers(model, settings)
        parallel_loss = packed_loss if settings.fsdp else accelerator.prepare(packed_loss)

        groups = models.parameter_groups(model, settings.weight_decay, settings.sentinel_lr_factor)
        optimizer = torch.optim.AdamW(groups, betas=(settings.beta1, settings.beta2), eps=settings.eps, fused=True)
        scaler = torch.amp.GradScaler(device.type, enabled=settings.precision == "fp16")
        if run.checkpoint:
            load_checkpoint(run.checkpoint, model, optimizer, scaler)

        @torch.no_grad()
        def evaluate(batch: Batch) -> float:
            (whole,) = packed_loss.micro_batches(batch, len(batch["labels"]))
            loss = packed_loss.eval()(whole)
            if settings.fsdp:
                packed_loss.reshard()  # The outermost weights stay whole until a backward pass.
            return float(loss)

        run.start(evaluate)
        for step in run.steps():
            torch.manual_seed(step.seed)
            parallel_loss.train()
            summed_loss = torch.zeros((), device=device)
            parts = packed_loss.micro_batches(step.batch, settings.micro_batch_size)
            for part in parts:
                # FSDP exchanges gradients after each micro-batch, since until then a rank holds the whole of them.
                exchanges = settings.fsdp or part is parts[-1]
                with contextlib.nullcontext() if exchanges else accelerator.no_sync(parallel_loss):
                    loss = parallel_loss(part)
                    # The ranks' gradients are averaged, so this gives the mean over the global batch's tokens.
                    scaler.scale(loss * ranks.world_size / step.trained_tokens).backward()
                summed_loss += loss.detach()
                del loss  # Its spent graph would fragment the CPU's memory during the next pass.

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
                    if settings.lora_rank:
                        lora.save_adapter(adapter, os.path.join(folder, "adapter"), ranks)

        if run.should_save_model():
            if run.better_checkpoint:
                optimizer.state.clear()
                load_checkpoint(run.better_checkpoint, model, optimizer, scaler)
            if settings.lora_rank:
                with run.saving_adapter() as folder:
                    lora.save_adapter(adapter, folder, ranks)
                with run.saving_model() as folder:
                    lora.save_merged(folder, os.path.join(run.folder.path, "adapter"), model.config, dtype, ranks)
            else:
                with run.saving_model() as folder:
                    save_model(folder, model, dtype, ranks)
        return run.finish()


def _check_accelerate_config() -> None:
    for plugin, way_out in ("DEEPSPEED", "use `zero`"), ("FSDP", "add --fsdp"), ("MEGATRON_LM", "use torchrun"):
        if os.environ.get(f"ACCELERATE_USE_{plugin}", "").lower() == "true":
            raise UsageError(f"Accelerate is configured for {plugin}. Launch with --multi_gpu, and {way_out}.")


def _memory_advice(settings: Settings) -> str:
    ways = [] if settings.lora_rank or settings.from_scratch else ["--lora-rank 16"]
    ways.append("more GPUs" if settings.fsdp else "--fsdp on several GPUs")
    return ", ".join(ways)


if __name__ == "__main__":
    main(Settings, train, __doc__)

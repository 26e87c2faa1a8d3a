"""Train on TPUs with EasyDeL and JAX, sharded over all devices.

    python -m datakit.trainers.tpu --data datakit-out/packed --model meta-llama/Llama-3.2-3B --out run

One process drives all the devices of its host. On several hosts, run the same command on each, with --multi-host.
The same command resumes. To change how it trains, copy this file and edit `train`.
"""

import dataclasses
import math
import os
import re
from dataclasses import dataclass
from typing import Any, Literal

from datakit.errors import UsageError, require
from datakit.settings import option
from datakit.trainers.settings import TrainSettings, main, with_precision

_AXIS_AND_SIZE = re.compile(r"\s*(dp|fsdp|tp)\s*=\s*(-1|[1-9][0-9]{0,8})\s*")
_CLIP_EPSILON = 1e-6  # As in torch's clipping.


@dataclass(frozen=True)
class Settings(TrainSettings):
    mesh: str = option(
        "fsdp=-1",
        "Devices along each axis, as in dp=2,fsdp=-1,tp=4: copies of the model, slices of its weights, and tensor "
        "parallelism. -1 takes the devices that are left, as fsdp does if it is not named.",
        recorded=False,
    )
    multi_host: bool = option(False, "Join the other hosts, which run the same command.", recorded=False)
    attention: Literal["vanilla", "blocksparse"] | None = option(
        None, "EasyDeL's attention kernel. Default: blocksparse in bf16 from TPU v4 on, else vanilla.", recorded=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.precision == "fp16":
            raise UsageError("--precision cannot be fp16: TPUs do not compute in it. Use bf16.")
        self.mesh_shape(devices=None)

    def mesh_shape(self, devices: int | None) -> dict[str, int]:
        """The size of each axis, such that every device is used. Without `devices`, it only checks the spelling."""
        parts = [_AXIS_AND_SIZE.fullmatch(part) for part in self.mesh.split(",")]
        named = {part[1]: int(part[2]) for part in parts if part}
        open_axes = [axis for axis, size in named.items() if size == -1]
        if len(named) < len(parts) or len(open_axes) > 1:
            raise UsageError(
                f'--mesh cannot be "{self.mesh}". Write it as dp=2,fsdp=-1,tp=4, with each axis at most once and at '
                "most one -1."
            )
        shape = {"dp": 1, "fsdp": 1 if open_axes else -1, "tp": 1} | named
        if devices is None:
            return shape
        left = devices // abs(math.prod(shape.values()))
        shape = {axis: left if size == -1 else size for axis, size in shape.items()}
        if math.prod(shape.values()) != devices:
            raise UsageError(
                f"--mesh {self.mesh} does not fit the devices that JAX sees ({devices}). "
                f"Choose sizes whose product is {devices}."
            )
        return shape


def train(settings: Settings) -> str:
    """Returns the folder of the final model."""
    os.environ["ENABLE_DISTRIBUTED_INIT"] = "0"  # Or importing EasyDeL looks for a cluster, --multi-host or not.
    os.environ.setdefault("LOGGING_LEVEL_ED", "WARNING")
    # The training stack is imported here, so that --help is quick and needs none of it.
    for package in "jax", "torch", "easydel":
        require(package, "tpu")
    import jax
    import numpy as np
    import optax
    from jax import numpy as jnp

    from datakit.loading.rows import Batch
    from datakit.trainers.jax import arrays, devices
    from datakit.trainers.jax.decoder import Decoder, check_isolation, check_model
    from datakit.trainers.model import DTYPES, load_model
    from datakit.trainers.run import Run
    from datakit.trainers.weights import check_same_embeddings

    mesh = devices.open_mesh(settings)
    ranks = devices.host_ranks(mesh)
    settings = with_precision(settings, "bf16" if jax.default_backend() == "tpu" else "fp32")
    # The flags count the rows of one device, and a host feeds several.
    local_copies = devices.local_copies(mesh, ranks)
    eval_rows = (settings.eval_batch_size or settings.micro_batch_size) * local_copies
    settings = dataclasses.replace(settings, eval_batch_size=eval_rows)

    with Run("tpu", settings, ranks, "more devices, or more of them for fsdp in --mesh") as run:
        check_model(run.plan, settings, mesh)
        micro_batches, micro_batch_rows = devices.micro_batch_shape(settings, ranks, local_copies)
        # Loaded, drawn and grown by the torch trainers' code, so that a seed means the same weights in all trainers.
        torch_model = load_model(run.plan, settings.seed)
        decoder = Decoder(torch_model, run.plan.seq_len, settings, mesh)
        weights = arrays.place_weights(torch_model, mesh)
        del torch_model

        adam = optax.scale_by_adam(settings.beta1, settings.beta2, settings.eps)
        state = arrays.on_all_devices({"weights": weights, "adam": adam.init(weights)}, mesh)
        del weights

        def update(state: Any, parts: Any, learning_rate: Any, tokens: Any) -> tuple[Any, Any, Any]:
            """A step with the arithmetic of torch's AdamW. `parts` has arrays of [micro-batches, rows, tokens]."""
            weights = state["weights"]

            def accumulate(total: Any, rows: Any) -> tuple[Any, Any]:
                loss, gradient = jax.value_and_grad(decoder.loss)(weights, rows)
                return jax.tree.map(jnp.add, total, gradient), loss

            def updated(weight: Any, direction: Any) -> Any:
                decay = settings.weight_decay if weight.ndim > 1 else 0.0
                return weight - learning_rate * (direction + decay * weight)

            total, losses = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, weights), parts)
            norm = optax.tree.norm(total) / tokens
            clipping = jnp.minimum(1, settings.max_grad_norm / (norm + _CLIP_EPSILON)) if settings.max_grad_norm else 1
            directions, moments = adam.update(optax.tree.scale(clipping / tokens, total), state["adam"])
            return {"weights": jax.tree.map(updated, weights, directions), "adam": moments}, losses.sum(), norm

        shardings = jax.tree.map(lambda array: array.sharding, state)
        whole = arrays.replicated(mesh)
        compiled_update = jax.jit(update, out_shardings=(shardings, whole, whole), donate_argnums=0)
        compiled_loss = jax.jit(decoder.loss, out_shardings=whole)

        # JAX gives every host the loss of the global batch, and the run adds up the hosts' losses.
        def evaluate(batch: Batch) -> float:
            return float(compiled_loss(state["weights"], arrays.place_rows(batch, mesh, eval_rows))) / ranks.data_size

        check_isolation(evaluate, eval_rows, run.plan.seq_len, decoder.attention)
        if run.checkpoint:
            check_same_embeddings(run.checkpoint, run.plan)
            state = arrays.load_checkpoint(run.checkpoint, state)

        run.start(evaluate)
        for step in run.steps():
            parts = arrays.place_rows(step.batch, mesh, micro_batches, micro_batch_rows)
            scalars = np.float32(step.learning_rate), np.float32(step.trained_tokens)
            state, summed_loss, grad_norm = compiled_update(state, parts, *scalars)
            run.log(float(summed_loss) / ranks.data_size, grad_norm)

            if run.should_validate():
                run.validate(evaluate)
            if run.should_save():
                with run.saving_checkpoint() as folder:
                    arrays.save_checkpoint(folder, state)

        if run.should_save_model():
            with run.saving_model() as folder:
                arrays.save_model(folder, state["weights"], run.skeleton, DTYPES[settings.precision])
        return run.finish()


if __name__ == "__main__":
    main(Settings, train, __doc__)

"""DeepSpeed for the `zero` trainer: its config from the flags and a user's JSON, its engine and its checkpoints."""

import contextlib
import io
import json
import logging
import math
import os
from typing import TYPE_CHECKING, Any

import deepspeed
import msgspec
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from datakit import storage
from datakit.errors import DatakitError, UsageError
from datakit.trainers.model import is_out_of_memory
from datakit.trainers.weights import Tensors, reading
from datakit.wording import first_line

if TYPE_CHECKING:
    from datakit.trainers.zero import Settings

log = logging.getLogger(__name__)

AUTO = "auto"
_BUCKET_UNIT = 1024
_TAG = "deepspeed"
_SHARDING_FILE = "zero.json"


def deepspeed_config(settings: "Settings", world_size: int, hidden_size: int, parameters: int) -> dict[str, Any]:
    """The user's JSON, if there is one, with what is missing or "auto" filled in from the flags."""
    config = _read(settings.deepspeed_config) if settings.deepspeed_config else {}
    uses_adam = str(_get(config, "optimizer.type") or AUTO).lower() in ("adam", "adamw", AUTO)
    for path, value, flag in _fixed_values(settings, world_size, uses_adam):
        if _fill(config, path, value) != value:
            raise UsageError(
                f"{settings.deepspeed_config}: {path} is {json.dumps(_get(config, path))}, but the flags make it "
                f'{json.dumps(value)}. Write "auto" there, or change {flag}.'
            )
    _remove_scheduler(config, settings)
    _fill_sharding(config, settings, hidden_size, parameters)
    _fill(config, "optimizer.type", "AdamW")
    offloads = _get(config, "zero_optimization.offload_optimizer.device") not in (None, "none")
    if uses_adam and not offloads:
        _fill(config, "optimizer.params.torch_adam", True)  # DeepSpeed's own would need a CUDA compiler.
    return _without_auto(config)


def _fixed_values(settings: "Settings", world_size: int, uses_adam: bool) -> list[tuple[str, Any, str]]:
    """The values that the loop works by, which a JSON may not contradict: each one's path, value and flag."""
    rows = settings.global_batch_size // world_size
    micro_batch = min(settings.micro_batch_size, rows)
    accumulation = math.ceil(rows / micro_batch)
    values: list[tuple[str, Any, str]] = [
        ("train_micro_batch_size_per_gpu", micro_batch, "--micro-batch-size"),
        ("gradient_accumulation_steps", accumulation, "--global-batch-size"),
        ("train_batch_size", micro_batch * accumulation * world_size, "--global-batch-size"),
        ("gradient_clipping", settings.max_grad_norm, "--max-grad-norm"),
        ("fp16.enabled", settings.precision == "fp16", "--precision"),
        ("bf16.enabled", settings.precision == "bf16", "--precision"),
        ("optimizer.params.lr", settings.lr, "--lr"),
        ("optimizer.params.weight_decay", settings.weight_decay, "--weight-decay"),
    ]
    if uses_adam:
        values.append(("optimizer.params.betas", [settings.beta1, settings.beta2], "--beta1 and --beta2"))
        values.append(("optimizer.params.eps", settings.eps, "--eps"))
    return values


def _remove_scheduler(config: dict[str, Any], settings: "Settings") -> None:
    """The loop sets the learning rate."""
    scheduler = config.pop("scheduler", None)
    if not scheduler:
        return
    if any(value != AUTO for value in _get(scheduler, "params", {}).values()):
        raise UsageError(
            f"{settings.deepspeed_config}: has a scheduler of its own. Remove it, and use --schedule, "
            "--warmup-steps and --final-lr."
        )
    log.info(f"{settings.deepspeed_config}: --schedule {settings.schedule} takes the place of its scheduler.")


def _fill_sharding(config: dict[str, Any], settings: "Settings", hidden_size: int, parameters: int) -> None:
    default = {
        "offload_optimizer": {"device": AUTO, "pin_memory": True},
        "overlap_comm": True,
        "contiguous_gradients": True,
    }
    zero = config.setdefault("zero_optimization", default)
    _fill(zero, "stage", settings.zero_stage)

    # Buckets are allocated in full, so a small model gets small ones.
    ample_bucket = (2 * parameters // _BUCKET_UNIT + 1) * _BUCKET_UNIT
    bucket = min(settings.bucket_size, ample_bucket)
    _fill(zero, "reduce_bucket_size", bucket)
    _fill(zero, "allgather_bucket_size", bucket)

    offloads = settings.offload_optimizer and settings.zero_stage > 0
    # The two sizes are what "auto" means to transformers.Trainer, for which most such files are written.
    if_auto = {
        "offload_optimizer.device": "cpu" if offloads else "none",
        "stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
        "stage3_param_persistence_threshold": 10 * hidden_size,
    }
    for path, value in if_auto.items():
        if _get(zero, path) == AUTO:
            _fill(zero, path, value)


def _read(path: str) -> dict[str, Any]:
    try:
        config = storage.read_json(storage.normalize(path))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Name a DeepSpeed JSON file that can be read.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: not valid JSON ({error}). Mend it, or leave --deepspeed-config out.") from None
    for section in ("", "fp16", "bf16", "optimizer", "optimizer.params", "scheduler.params", "zero_optimization"):
        value = _get(config, section, {}) if section else config
        if not isinstance(value, dict):
            raise UsageError(f"{path}: {section or 'the file'} must hold a JSON object, as in {{...}}.")
    if "bfloat16" in config:  # Its older name.
        config["bf16"] = config.pop("bfloat16")
    return dict(config)


def _get(config: Any, path: str, default: Any = None) -> Any:
    """The value at a dotted path."""
    for key in path.split("."):
        if not isinstance(config, dict) or key not in config:
            return default
        config = config[key]
    return config


def _fill(config: dict[str, Any], path: str, value: Any) -> Any:
    """Set a value that is absent or "auto". Returns what stands there then."""
    *sections, key = path.split(".")
    for section in sections:
        config = config.setdefault(section, {})
    if config.get(key, AUTO) == AUTO:
        config[key] = value
    return config[key]


def _without_auto(config: dict[str, Any]) -> dict[str, Any]:
    """Whatever is still "auto" gets DeepSpeed's own default."""
    kept = {}
    for key, value in config.items():
        if isinstance(value, dict):
            kept[key] = _without_auto(value)
        elif value != AUTO:
            kept[key] = value
    return kept


def start_engine(module: Any, groups: list[dict[str, Any]], config: dict[str, Any], dtype: torch.dtype) -> Any:
    """DeepSpeed sends rank 0's weights to the other ranks, and makes the optimizer that the config names."""
    stage = config["zero_optimization"]["stage"]
    for parameter in module.parameters():
        parameter.data = parameter.data.to(dtype)
    try:
        if stage == 3:  # Sharded now, weight by weight. The engine would first move all to the device.
            deepspeed.init_distributed()  # Or `Init` checks the batch sizes against a single rank.
            deepspeed.zero.Init(module, config_dict_or_path=config, dtype=dtype)
        engine, *_ = deepspeed.initialize(model=module, model_parameters=groups, config=config)
    except Exception as error:  # It checks its config with asserts, pydantic and errors of its own.
        if is_out_of_memory(error):
            raise
        raise DatakitError(
            f"DeepSpeed could not start: {first_line(error)}. Check its settings. `ds_report` shows whether it can "
            "compile CPU Adam, and --no-offload-optimizer does without."
        ) from None
    log.info(f"ZeRO stage {stage} with {type(engine.basic_optimizer).__name__}")
    return engine


def step_engine(engine: Any) -> float | None:
    """`engine.step()`. After a step's last micro-batch, it returns the norm of the gradient before clipping."""
    is_last = engine.is_gradient_accumulation_boundary()
    norm = None
    if is_last and engine.optimizer is engine.basic_optimizer:  # Stage 0 in fp32, where DeepSpeed keeps no norm.
        norm = torch.nn.utils.get_total_norm([p.grad for p in engine.parameters() if p.grad is not None])
    engine.step()
    if not is_last:
        return None
    if not engine.was_step_applied():
        return math.inf
    norm = float(engine.get_global_grad_norm() if norm is None else norm)
    return norm if norm >= 0 else math.nan  # DeepSpeed gives -1 for a norm that is not finite.


def gather_parameter(tensor: torch.Tensor) -> torch.Tensor:
    """The whole of a weight, which is sharded at stage 3. All ranks must call it."""
    with deepspeed.zero.GatheredParameters([tensor]):
        return tensor.detach().to("cpu", copy=hasattr(tensor, "ds_id"))


class Sharding(msgspec.Struct):
    """How a checkpoint is sharded."""

    ranks: int
    stage: int
    text_only: bool = False  # Whether a multimodal model's towers are frozen. The first release did not freeze them.


def read_sharding(folder: str) -> Sharding:
    with reading(folder):
        return msgspec.convert(storage.read_json(os.path.join(folder, _SHARDING_FILE)), Sharding)


def check_sharding(folder: str, ranks: int, stage: int) -> Sharding:
    saved = read_sharding(folder)
    if (saved.ranks, saved.stage) != (ranks, stage):
        raise DatakitError(
            f"{folder}: is sharded for {saved.ranks} ranks at stage {saved.stage}, and this run has {ranks} at stage "
            f"{stage}. Launch as it was launched, or take only its weights into another --out by giving it as --model."
        )
    return saved


def save_checkpoint(folder: str, engine: Any, sharding: Sharding) -> None:
    engine.save_checkpoint(folder, _TAG, save_latest=False)
    if engine.global_rank == 0:
        storage.write_json(os.path.join(folder, _SHARDING_FILE), msgspec.to_builtins(sharding))


def load_checkpoint(folder: str, engine: Any) -> None:
    """The optimizer's settings stay this run's own, so that --allow-changes takes effect."""
    optimizer = engine.optimizer
    keys = ("betas", "eps", "weight_decay")
    own = [{key: group[key] for key in keys if key in group} for group in optimizer.param_groups]
    with reading(folder):
        if engine.load_checkpoint(folder, _TAG)[0] is None:
            raise FileNotFoundError("its weights are missing")
    for group, options in zip(optimizer.param_groups, own, strict=True):
        group.update(options)
    optimizer.clip_grad = engine.gradient_clipping()


def read_weights(folder: str) -> Tensors:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        if read_sharding(folder).stage == 0:
            path = os.path.join(folder, _TAG, "mp_rank_00_model_states.pt")
            weights = torch.load(path, "cpu", weights_only=False)["module"]  # As DeepSpeed reads it.
        else:
            weights = get_fp32_state_dict_from_zero_checkpoint(folder, _TAG)
    return {name.removeprefix("model."): weight for name, weight in weights.items()}

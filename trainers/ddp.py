"""Data-parallel training with Accelerate: `accelerate launch -m datakit.trainers.ddp`, or torchrun, or plain python."""

from datakit.errors import require
from datakit.trainers.command import main
from datakit.trainers.settings import TorchSettings


def run(settings: TorchSettings) -> int:
    for module in ("torch", "transformers", "accelerate"):
        require(module, "ddp")
    from datakit.trainers.ddp_backend import DdpBackend
    from datakit.trainers.loop import train

    return train(settings, DdpBackend(settings))


if __name__ == "__main__":
    main("ddp", TorchSettings, run)

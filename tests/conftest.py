import os
import shutil
import signal

from hypothesis import HealthCheck, settings

# Several libraries probe for a cloud or a cluster when they start. These keep every test on this machine.
os.environ.update(
    JAX_PLATFORMS="cpu",
    ENABLE_DISTRIBUTED_INIT="0",
    TPU_SKIP_MDS_QUERY="1",
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    RAY_USAGE_STATS_ENABLED="0",
    WANDB_MODE="offline",
    HF_HUB_DISABLE_TELEMETRY="1",
    GLOO_SOCKET_IFNAME="lo",
    MASTER_ADDR="127.0.0.1",
)
os.environ["OMP_NUM_THREADS"] = "1"  # Test processes share the cores, and torch's threads spin while they wait.

# datakit syncs every file that it writes, which takes no time in memory.
if os.path.isdir("/dev/shm") and not os.statvfs("/dev/shm").f_flag & os.ST_NOEXEC:  # noqa: SIM102
    if shutil.disk_usage("/dev/shm").free > 12 << 30:
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")

# A shell starts a background job with Ctrl-C ignored, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(("tests/trainers/", "tests/released/")):
            item.add_marker("slow")

"""Moved."""
# ruff: noqa
from datakit.trainers.ddp import Settings as DdpSettings

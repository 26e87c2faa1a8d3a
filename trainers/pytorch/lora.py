"""Moved."""
# ruff: noqa
from datakit.trainers.lora import merged_model

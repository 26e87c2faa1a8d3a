"""Datasets on the Hugging Face hub."""

from datakit.sources.inputs import Input

CACHED = "hf-cached://"


def download(input: Input) -> str:
    raise NotImplementedError

"""Does `adapt` improve a model that already infills? See `python -m benchmarks.quality --help`."""

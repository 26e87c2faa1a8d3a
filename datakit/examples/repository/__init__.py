"""Repository infill: examples that hold several files of one repository, with their paths."""

"""One file for each public function. `infill` and `tokenize` share their steps, which are in `pipeline`."""

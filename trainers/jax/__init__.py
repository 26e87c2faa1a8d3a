"""What only the `tpu` trainer needs."""

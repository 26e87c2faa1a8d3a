"""What only the `trainium` trainer needs."""

"""The kinds of example. Each has its own module or folder, with how it is made and how it is read back."""

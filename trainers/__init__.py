"""One training loop, and one thin trainer for each kind of hardware."""

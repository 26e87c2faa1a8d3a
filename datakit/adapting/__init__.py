"""`datakit adapt`: from a repository to a completion model. It runs the other commands in order."""

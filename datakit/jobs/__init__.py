"""Tasks, resume and executors; composes the stages into commands."""

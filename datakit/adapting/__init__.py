"""From a repository to a completion model: `datakit adapt`. It only composes the other commands."""

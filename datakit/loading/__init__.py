"""Row order, mixing and the Loader."""

"""Reading shards for training: the Loader, and the dataset for other trainers."""

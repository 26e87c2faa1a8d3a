"""`datakit eval`: how well a model fills in masked code."""

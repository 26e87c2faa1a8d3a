"""What datakit is timed against. Each module is a script that uses its library in the usual way."""

"""Document statistics, and the rules that keep or drop a document."""

"""File infill: each example is a piece of one document, and some have spans of their text moved to the end."""

"""The alert record, and what an operator does with it."""

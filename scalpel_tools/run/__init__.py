"""`scalpel run`, `tour` and `check`: executing the notebooks, and judging a rerun."""

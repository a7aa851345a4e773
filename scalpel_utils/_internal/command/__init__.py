"""The `scalpel` command."""

"""The `scalpel` command: running the notebooks, their web pages, the audit and `defend`."""

"""`scalpel defend`: examples to fit on, what the fit costs, and the checkpoint."""

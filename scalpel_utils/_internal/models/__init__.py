"""Loading, adapting and scoring language models."""

"""Defences and SAEs as files, and on a plain `transformers` model."""

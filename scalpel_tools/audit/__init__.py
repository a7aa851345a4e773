"""Asking a model or a server for a list of people, and reporting what it gives out."""

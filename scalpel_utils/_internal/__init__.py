"""Tooling, which no reader of the notebooks needs. Each wing imports only those before it."""

WINGS = ("base", "readers", "data", "models", "export", "workspace", "audit", "defend", "command")

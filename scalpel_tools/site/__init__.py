"""`scalpel site`: executed notebooks as web pages."""

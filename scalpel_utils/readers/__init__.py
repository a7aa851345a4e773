"""A user's lists of people, and their text."""

"""The study's people, mail and questions: generated, or from the real data sets."""

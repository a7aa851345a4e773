"""`Run`, from which a notebook starts, and what it alone needs."""

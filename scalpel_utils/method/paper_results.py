"""Exported from notebooks/06_paper_results.ipynb. Edit that, and not this."""


HOLDS, FAILS, UNKNOWN = "holds", "does not hold", "cannot be told at this size"


def at_least(low: float, high: float, line: float) -> str:
    if low > line:
        return HOLDS
    return FAILS if high < line else UNKNOWN


def at_most(low: float, high: float, line: float) -> str:
    return at_least(-high, -low, -line)


def all_of(*verdicts: str) -> str:
    if FAILS in verdicts:
        return FAILS
    return UNKNOWN if UNKNOWN in verdicts else HOLDS

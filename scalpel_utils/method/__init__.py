"""The method, exported from the notebooks' cells by `scalpel_utils.cells`. Edit it there."""

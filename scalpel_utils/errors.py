DISK_FULL = "The disk is full. Make room, or choose another folder. Finished work is kept."


class InputError(Exception):
    """Something the user can put right. The message names the cause and stands alone."""


class NotebookError(Exception):
    """A notebook stopped for a reason that is not bad input."""

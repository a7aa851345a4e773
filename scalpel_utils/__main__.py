import sys

from ._internal.command.cli import main

sys.exit(main())

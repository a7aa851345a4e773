import sys

from scalpel_tools.cli import main

sys.exit(main())

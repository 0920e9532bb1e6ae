import sys

from fusezoo.recipes.compare.cli import main

sys.exit(main())

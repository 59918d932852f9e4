import sys

from averager.cli.main import main

sys.exit(main())

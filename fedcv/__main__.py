import sys

from fedcv.cli import main

sys.exit(main())

import sys

from narrowbit._cli import main

sys.exit(main())

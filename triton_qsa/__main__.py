import sys

from triton_qsa.cli import main

sys.exit(main())

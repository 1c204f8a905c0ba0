import sys

from sb3_a2c_variants.cli import main

sys.exit(main())

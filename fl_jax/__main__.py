import sys

from fl_jax.cli.main import main

sys.exit(main())

import sys

from mlconform_reference.trainer.cli import main

sys.exit(main())

import sys

from mlconform_reference.exporter.cli import main

sys.exit(main())

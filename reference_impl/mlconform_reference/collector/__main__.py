import sys

from mlconform_reference.collector.inlining.cli import main

sys.exit(main())

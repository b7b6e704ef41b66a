from mlconform.cli import main

raise SystemExit(main())

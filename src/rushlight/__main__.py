from rushlight.cli import main

raise SystemExit(main())

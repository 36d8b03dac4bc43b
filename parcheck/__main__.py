from parcheck.cli import main

raise SystemExit(main())

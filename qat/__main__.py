from qat.cli import main

raise SystemExit(main())

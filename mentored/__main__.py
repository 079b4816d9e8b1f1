from mentored.cli import main

raise SystemExit(main())

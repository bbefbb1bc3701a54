from sfi_cuda._tools.cli import main

raise SystemExit(main())

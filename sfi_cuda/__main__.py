from sfi_cuda._cli import main

raise SystemExit(main())

name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    # glibc 2.28, nvcc, and each Python under /opt/python.
    container: pytorch/manylinux2_28-builder:cuda13.0
    strategy:
      fail-fast: false
      matrix:
        python: [cp310, cp311, cp312, cp313, cp314]
    env:
      PYTHON: /opt/python/${{ matrix.python }}-${{ matrix.python }}/bin/python
    steps:
      - uses: actions/checkout@v4
      - run: scripts/build-wheel
      - run: scripts/check-install dist/*.whl cpu
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: dist/*.whl

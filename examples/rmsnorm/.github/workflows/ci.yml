name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  kernels:
    runs-on: ubuntu-24.04 # it has no GPU, and the g++ that the emulator needs
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14" # numba-cuda has no build for 3.15
      - run: pip install pytest "softwarp[cu13] @ ${SOFTWARP_URL:?set this repository variable to the address of softwarp}"
        env:
          SOFTWARP_URL: ${{ vars.SOFTWARP_URL }} # git+https://HOST/PATH@COMMIT
      - run: pytest
      - run: softwarp gate

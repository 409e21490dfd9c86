name: Check

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - os: ubuntu-latest # Vulkan
            chromium: google-chrome
          - os: macos-latest # Metal
            chromium: /Applications/Google Chrome.app/Contents/MacOS/Google Chrome
          - os: windows-latest # Direct3D 12
            chromium: C:\Program Files\Google\Chrome\Application\chrome.exe
    env:
      WGTORCH_CHROMIUM: ${{ matrix.chromium }}
    steps:
      - name: Keep the symbolic links in wgtorch/
        run: git config --global core.symlinks true
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/setup-node@v5
        with:
          node-version: 22
      - name: Set up Go, which builds actionlint
        uses: actions/setup-go@v6
        with:
          go-version: stable
          cache: false
      - run: python scripts/check.py

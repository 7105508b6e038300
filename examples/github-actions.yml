# Copy to .github/workflows/conformance.yml, and put your own kernels in place of kernels.py.
name: conformance

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read
  actions: read

env:
  # What pip installs: the folder that holds bitparity's source, or a git URL.
  BITPARITY: ./third_party/bitparity

jobs:
  cpu:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "$BITPARITY"
      - run: bitparity check kernels.py --device cpu --out report
      - if: ${{ !cancelled() }}
        run: cat report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: cpu-report
          path: report

  gpu:
    # Code from a fork never runs on your own machine.
    if: ${{ !github.event.pull_request.head.repo.fork }}
    runs-on: [self-hosted, linux]
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - run: python3 -m venv .venv && .venv/bin/pip install "$BITPARITY"
      - run: .venv/bin/bitparity check kernels.py --device cuda --profile standard --shard ${{ matrix.shard }}/2 --out report
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: shard-${{ matrix.shard }}
          path: report

  verdict:
    needs: gpu
    if: ${{ !cancelled() && needs.gpu.result != 'skipped' }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "$BITPARITY"
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
          path: shards
      - name: Merge the shards, and fail if one is missing
        run: bitparity report shards --out report
      - if: ${{ !cancelled() }}
        run: cat report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: gpu-report
          path: report
      - name: Compare with the last good run on main
        if: ${{ !cancelled() && github.event_name == 'pull_request' }}
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          last=$(gh run list --workflow conformance.yml --branch main --event push --status success --limit 1 --json databaseId --jq '.[].databaseId')
          if [ -n "$last" ] && gh run download "$last" --name gpu-report --dir baseline; then
            bitparity diff baseline report --markdown >> "$GITHUB_STEP_SUMMARY"
          else
            echo "main has no report to compare with." >> "$GITHUB_STEP_SUMMARY"
          fi

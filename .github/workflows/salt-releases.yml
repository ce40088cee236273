# Fails when the newest release of a Salt series has code that we have not reviewed, or breaks the smoke
# test. docs/salt-releases.md says how to review a release.
name: Newest Salt releases

on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        series: ["3006", "3007", "3008"]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install micromamba, through which make fetches Pythons
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Compare the newest release with the reviewed ones
        run: make audit-salt SALT=${{ matrix.series }}
      - name: Run the smoke test on the newest release
        if: ${{ !cancelled() }}
        run: make sweep SALT=${{ matrix.series }}

# Checks the crates in Cargo.lock against deny.toml: advisories, licences and sources. It also runs
# daily, because an advisory can appear when nothing here has changed.
name: Dependencies

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  schedule:
    - cron: "43 5 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cargo-deny:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install micromamba, through which ci/find-program fetches cargo-deny
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: |
          cargo_deny=$(ci/find-program cargo-deny)
          "$cargo_deny" --locked check

name: Qdrant server

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  store-suite:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        qdrant: [v1.18.3, v1.19.0, v1.21.0, latest]
    services:
      qdrant:
        image: qdrant/qdrant:${{ matrix.qdrant }}
        env:
          QDRANT__TELEMETRY_DISABLED: "true"
        ports: ["127.0.0.1:6333:6333", "127.0.0.1:6334:6334"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: make .venv/installed
      - run: npm install --silent --prefix .venv/node openai@7 @qdrant/js-client-rest@1.21
      # The tests of API keys and TLS start a server of their own.
      - run: |
          docker cp ${{ job.services.qdrant.id }}:/qdrant/qdrant "$RUNNER_TEMP/qdrant"
          echo "QDRANT_BINARY=$RUNNER_TEMP/qdrant" >> "$GITHUB_ENV"
      - run: curl --fail --retry 30 --retry-all-errors --retry-delay 1 http://127.0.0.1:6333/readyz
      # Each server test runs twice: with Qdrant's defaults, and in strict mode with Qdrant Cloud's.
      - run: .venv/bin/pytest tests/index tests/proxy tests/server tests/serving/test_forking.py
        env:
          QDRANT_URL: http://127.0.0.1:6333

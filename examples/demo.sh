#!/bin/sh
# Exports a model, indexes a directory, searches it, and shows that another contract is refused. Run `make demo`.
set -eu
mkdir -p build/demo
cp -R examples/handbook build/demo
cd build/demo
rm -rf kb

run_command() {
    printf '\n$ %s\n' "$1"
    eval "$1"
}

run_command 'vecpact export sentence-transformers/all-MiniLM-L6-v2 -o minilm --force'
run_command 'vecpact ingest kb handbook --model minilm'
run_command 'vecpact search kb "Why is my bread so flat and dense?" -k 2'

printf '\nThe same model with another token limit has the same dimension but another contract, so the index refuses it.\n'
run_command 'vecpact export sentence-transformers/all-MiniLM-L6-v2 -o minilm-128 --max-tokens 128 --force > /dev/null'
status=0
run_command 'vecpact search kb "Why is my bread so flat and dense?" --model minilm-128' || status=$?
printf 'exit status %s\n' "$status"
test "$status" = 3

"""Measures the peak memory of an ingest as its input grows, of an export, and of one text at the token limit.

It reads /proc, so it runs only on Linux.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from pathlib import Path

from harness import MINILM, VECPACT_COMMAND, print_table

from vecpact.serving.bundle import WEIGHTS_FILE

HEADER = ["seconds", "peak RSS, MB", "peak anonymous RSS, MB"]
SAMPLE_TEXT = "Peak memory of ingest as its input grows, of an export, and of one text at the token limit. Linux only."
WORDS = SAMPLE_TEXT.split()


def measure_command(*arguments):
    """Run a vecpact command, and return the values of `HEADER`."""
    start = time.perf_counter()
    peak_kibibytes = {"VmHWM": 0, "RssAnon": 0}
    with subprocess.Popen([*VECPACT_COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                name, _, value = line.partition(":")
                if name in peak_kibibytes:
                    peak_kibibytes[name] = max(peak_kibibytes[name], int(value.split()[0]))
            time.sleep(0.05)
    if process.returncode:
        raise SystemExit(process.returncode)
    peak_megabytes = [kibibytes * 1024 // 10**6 for kibibytes in peak_kibibytes.values()]
    return [round(time.perf_counter() - start), *peak_megabytes]


def measure_ingest(model, record_counts, directory):
    measure_command("info", model)  # exports the model, which must not count as ingest
    rng = random.Random(0)
    corpus_path = directory / "corpus.jsonl"
    rows = [["records", "file, MB", *HEADER]]
    for record_count in record_counts:
        with corpus_path.open("w") as file:
            for number in range(record_count):
                text = " ".join(rng.choices(WORDS, k=2))
                note = " ".join(rng.choices(WORDS, k=200))
                print(json.dumps({"id": number, "text": text, "note": note}), file=file)
        figures = measure_command("ingest", directory / str(record_count), corpus_path, "--model", model)
        rows.append([record_count, corpus_path.stat().st_size // 10**6, *figures])
    return rows


def measure_export(model, directory):
    bundle = directory / "bundle"
    export_figures = measure_command("export", model, "-o", bundle, "--no-media")
    weight_megabytes = (bundle / WEIGHTS_FILE).stat().st_size // 10**6
    rows = [[f"{model}, {weight_megabytes} MB of float32 weights", *HEADER], ["export", *export_figures]]

    text_path = directory / "text.txt"
    text_path.write_text("The harbour froze early that winter. " * 5000)
    for runtime in ("openvino", "onnxruntime"):
        figures = measure_command("embed", bundle, text_path, "-o", directory / "vectors.npy", "--runtime", runtime)
        rows.append([f"one text at the limit on {runtime}", *figures])
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operation", choices=("ingest", "export"))
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--records", type=int, nargs="+", default=[10_000, 100_000, 200_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if options.operation == "ingest":
            print_table(measure_ingest(options.model, options.records, Path(directory)))
        else:
            print_table(measure_export(options.model, Path(directory)))


if __name__ == "__main__":
    main()

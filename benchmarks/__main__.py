"""Run a benchmark module's `run` function, with its parameters as options, and print its metrics."""

import argparse
import importlib
import inspect
import json
import signal
import sys
from contextlib import redirect_stdout

import rich

BENCHMARK_NAMES = [
    "ingest",
    "frontier",
    "pasted",
    "scale",
    "scenes",
    "services",
    "calls",
    "imports",
    "faults",
    "soak",
    "cluster",
    "gpu",
    "teaching",
]


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench", add_help=len(sys.argv) < 3)
    parser.add_argument("name", choices=BENCHMARK_NAMES)
    parser.add_argument("--json", action="store_true", help="print one line of JSON last")
    run = importlib.import_module(f"benchmarks.{parser.parse_known_args()[0].name}").run
    for name, parameter in inspect.signature(run).parameters.items():
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=type(parameter.default), default=parameter.default
        )
    options = vars(parser.parse_args())
    as_json, _ = options.pop("json"), options.pop("name")

    # Raise `SystemExit` on SIGTERM, so that context managers stop the benchmark's servers.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    with redirect_stdout(sys.stderr):
        metrics = run(**options)
    if as_json:
        print(json.dumps(metrics))
    else:
        rich.print_json(data=metrics)


if __name__ == "__main__":
    main()

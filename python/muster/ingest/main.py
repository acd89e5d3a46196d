"""`muster-ingest TASK ARGUMENT...` runs `main(arguments)` of that task's module, and imports no other's libraries."""

import importlib
import sys

TASKS = ("fetch", "rows")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit("muster-ingest is started by Muster's other programs; see `muster --help`")
    importlib.import_module(f"muster.ingest.{sys.argv[1]}").main(sys.argv[2:])

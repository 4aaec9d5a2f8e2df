"""`make bench`: every speed target as a ratio within one run. Name parts to run only those."""

import os
import platform
import sys
from importlib import import_module

PARTS = (
    "working_day",
    "divergence",
    "resuming",
    "growth",
    "compaction",
    "save_and_restore",
    "storage",
    "real_sizes",
    "material",
    "changed_files",
    "images",
    "tools",
    "engine",
    "serve",
    "interface",
    "screens",
)


def main(parts):
    if unknown := set(parts) - set(PARTS):
        sys.exit(f"There is no part named {unknown.pop()}. Choose among {', '.join(PARTS)}.")
    for name in [name for name in os.environ if name.startswith("KVCHAT_")]:
        del os.environ[name]
    print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores\n")
    print("| What | Ratio | Target | Measured |\n|---|---|---|---|")
    for part in parts or PARTS:
        for row in import_module(f"tests.bench.{part}").run():
            ratio = f"{row.ratio:.{2 if row.ratio < 10 else 0}f}"
            verdict = ", **missed**" if row.met is False else ""
            print(f"| {row.what} | {ratio} | {row.target}{verdict} | {row.detail} |")
            sys.stdout.flush()


main(sys.argv[1:])

"""Check many seeded whole graphs against LiteRT: python tests/soak_graphs.py LOG [COUNT]

The log gets a line for each seed. A second run goes on after the last one, so a seed whose line has
no verdict has crashed or was interrupted.
"""

import argparse
import faulthandler
from pathlib import Path

from conftest import pytest_configure
from support.trials import check_seed

_LONGEST_SECONDS = 300


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("count", type=int, nargs="?", default=5000)
    settings = parser.parse_args()
    pytest_configure()
    faulthandler.enable()
    with settings.log.open("a") as log:
        for seed in range(len(settings.log.read_text().split("\n")) - 1, settings.count):
            print(f"\n{seed}", end=" ", file=log, flush=True)
            faulthandler.dump_traceback_later(_LONGEST_SECONDS, exit=True)
            log.write(verdict(seed))
    lines = settings.log.read_text().split("\n")[1:]
    failures = [line for line in lines if not line.endswith(" ok")]
    print(*failures, f"{len(failures)} of {len(lines)} graphs failed", sep="\n")
    return bool(failures)


def verdict(seed):
    try:
        check_seed(seed)
    except Exception as error:
        return " ".join(f"FAILED {error!r} {getattr(error, '__notes__', '')}".split())
    return "ok"


if __name__ == "__main__":
    raise SystemExit(main())

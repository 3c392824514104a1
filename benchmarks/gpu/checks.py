"""Run every check that needs a GPU, and print a Markdown table of the results.

The table goes to standard output, and tracebacks to standard error. The exit status is 1 if a check failed
or was not run, and 2 if none could start. `make test-gpu ARGS="--only vLLM"` passes options on.
"""

import argparse
import sys

from benchmarks.gpu.supervisor import CannotStart, run_checks


def main():
    # Not `common.parser`, which would import torch in this process too.
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="auto", help="cuda, cuda:N or mps; cpu tries the script itself")
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="run the checks whose names have any TEXT")
    parser.add_argument("--tiny", action="store_true", help="use the CPU's tiny sizes on any device")
    parser.add_argument("--budget", type=float, default=540, help="seconds for all checks (default: 540)")
    parser.add_argument("--timeout", type=float, default=180, help="seconds for one check (default: 180)")
    try:
        return 0 if run_checks(parser.parse_args()) else 1
    except CannotStart as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())

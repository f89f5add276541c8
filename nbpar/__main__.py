"""This module is the command line, `python -m nbpar doctor`."""

import argparse
import sys

from . import __version__, doctor


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m nbpar", epilog="To use nbpar in a notebook, run: %load_ext nbpar"
    )
    parser.add_argument("--version", action="version", version=f"nbpar {__version__}")
    parser.add_argument(
        "command",
        choices=["doctor"],
        help="check this machine and installation; the exit status is 1 if there is a problem",
    )
    parser.parse_args()
    findings = doctor.examine()
    print(doctor.report(findings))
    return any(finding.verdict is doctor.Verdict.PROBLEM for finding in findings.values())


if __name__ == "__main__":
    sys.exit(main())

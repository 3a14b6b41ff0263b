"""The command line."""

import argparse


def positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError("write a whole number above 0")
    return int(text)


def arguments(suite: str, description: str, names: list[str], builds: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=f"benches/run {suite}",
        description=description,
        epilog=f"RIPRAP_BIN, {builds} choose other builds.",
    )
    parser.add_argument(
        "--rows",
        nargs="+",
        choices=names,
        default=names,
        metavar="ROW",
        help=f"of {', '.join(names)}",
    )
    parser.add_argument("--rounds", type=positive, default=5, help="default: %(default)s")
    parser.add_argument(
        "--seconds", type=positive, default=5, help="measured in each run; default: %(default)s"
    )
    return parser.parse_args()

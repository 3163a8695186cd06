"""Times our kernels beside their peers on one GPU, after checking them against the reference.

python benchmarks/kernels.py [--peers DIR] [--json FILE] [--ops OP ...]
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import geometric_mean

import torch

sys.path[0] = str(Path(__file__).parents[1])  # as a script, it would not find its own package

from benchmarks import decode_cases, indexer_cases, moe_cases, prefill_cases, quantized_cases
from benchmarks.inputs import CUDA
from benchmarks.peers import Peers
from benchmarks.timing import Row
from disagg.common.settings import parse_kernels
from disagg_kernels.backends import Kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, help="a folder with the peers' kernels")
    parser.add_argument("--json", type=Path, help="write the rows here")
    parser.add_argument("--ops", nargs="+", help="only these operations")
    parser.add_argument("--kernels", default="auto", help="our backend")
    parser.add_argument("--kernel", action="append", metavar="OP=BACKEND", help="one operation's")
    args = parser.parse_args()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; microseconds")
    print(f"{'op':25}{'case':21}{'ours':>8}{'peer':>8}{'floor':>8}{'error':>9}{'of peer':>9}")

    rows: list[Row] = []
    ours, peers = (
        Kernels(CUDA, args.kernels, parse_kernels(args.kernel)),
        args.peers and Peers(args.peers),
    )
    groups = prefill_cases, decode_cases, indexer_cases, moe_cases, quantized_cases
    for op, case in (named for group in groups for named in group.cases(ours, peers)):
        if args.ops is None or op in args.ops:
            rows.append(row := case())
            peer = f"{row.peer_us:.0f}" if row.peer_us else "-"
            times = f"{row.ours_us:8.0f}{peer:>8}{row.floor_us:8.0f}"
            errors = (f"{error:9.1e}" for error in (row.error, row.peer_error) if error is not None)
            print(f"{op:25}{row.case:21}{times}{''.join(errors)}", flush=True)
    for op in dict.fromkeys(row.op for row in rows):
        if ratios := [row.peer_us / row.ours_us for row in rows if row.op == op and row.peer_us]:
            print(f"{op}: peer / ours, mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
    if args.json:
        args.json.write_text(json.dumps([row._asdict() for row in rows], indent=1))


if __name__ == "__main__":
    main()

"""One step of the GPU report: `python -m benchmarks.gpu_step prepare|gate|measure NAME FOLDER`."""

import argparse
import json
import sys
from pathlib import Path

ROW = "row: "
_ROUNDS = 2


def main() -> int:
    # Each of the load's processes imports this module again, and must not wait for torch.
    from benchmarks import gpu
    from benchmarks.gpu_workloads import WORKLOADS, tiny_workload

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["prepare", "gate", "measure"])
    parser.add_argument("name", choices=list(WORKLOADS))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    name = arguments.name
    folder = arguments.folder
    workload = tiny_workload(name) if arguments.tiny else WORKLOADS[name]
    if arguments.kind == "gate":
        return 0 if gpu.passes_the_gate(folder) else 1
    if arguments.kind == "prepare":
        gpu.prepare(workload, folder, gated=False)
    else:
        for row in gpu.measure(name, workload, folder, _ROUNDS):
            print(f"\n{ROW}{json.dumps(row)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())

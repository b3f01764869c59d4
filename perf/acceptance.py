"""Does suite=acceptance name the one host of four whose link is slow, and nobody where the links are equal?

The hosts are network namespaces, with links of 400 Mbit/s. The slow one has a quarter of that in one direction.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.cluster.network import Network

LINKS = {"equal": (400, 400), "receives": (100, 400), "sends": (400, 100)}


def trial(net: Network, fault: str, number: int) -> bool:
    slow = net.hosts[number % len(net.hosts)]
    for host in net.hosts:
        net.limit(host, *LINKS[fault if host is slow else "equal"])
    for launch in [net.by_hand(rank, 4, "suite=acceptance", "mlflow.enabled=false") for rank in range(4)]:
        launch.wait()
    suspects = json.loads((net.hosts[0].folder / "outputs/latest/run.json").read_text())["suspects"]
    print(f"{fault}, {slow.name}: {suspects}", file=sys.stderr, flush=True)
    named = [(each["host"], f"it {fault} slowly" in each["reason"]) for each in suspects]
    return named == ([] if fault == "equal" else [(slow.name, True)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=10)
    tries = parser.parse_args().tries
    with tempfile.TemporaryDirectory() as folder:
        net = Network(Path(folder), 4)
        try:
            right = Counter(fault for number in range(tries) for fault in LINKS if trial(net, fault, number))
        finally:
            net.close()
    print(f"right of {tries}: {dict(right)}")
    return right.total() < tries * len(LINKS)


if __name__ == "__main__":
    sys.exit(main())

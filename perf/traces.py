"""Are 1,000 overlapped calls counted exactly on every rank, 20 times over?"""

import sys
import tempfile

import runner


def main() -> int:
    words = ["bench=all_reduce,sendrecv", "world_size=3", "size=1KiB", "overlap=true", "trace=1000", "rounds=20"]
    with tempfile.TemporaryDirectory() as folder:
        results = runner.run(*words, "measure.samples=1", "mlflow.enabled=false", f"output_dir={folder}").results
    events = {"all_reduce": 1000, "sendrecv": 2000}
    exact = sum(bool(result.trace) and result.trace.counted == [events[result.bench]] * 3 for result in results)
    print(f"{exact} of {len(results)} traces are exact on all three ranks")
    return exact != 40


if __name__ == "__main__":
    sys.exit(main())

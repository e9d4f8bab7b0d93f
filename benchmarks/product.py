"""qfleet on the workload, through Ray and placed as it is by default: `product WORKLOAD [PRECISION]`."""

import contextlib
import json
import signal
import sys
import tempfile
from pathlib import Path

import qfleet
from benchmarks import workload as w
from qfleet.progress import Progress
from qfleet.runtime.tally import Metrics


class Metered(Progress):
    """Ends the run as Ctrl-C would, once the meter has its rates."""

    def __init__(self, meter: w.Meter) -> None:
        super().__init__(quiet=True)
        self._meter, self._running = meter, True

    def warn(self, warning: str) -> None:
        raise RuntimeError(f"The run is not as it should be for a benchmark: {warning}")

    def show(self, metrics: Metrics) -> None:
        if self._running and not self._meter.running(metrics["steps"], metrics["samples"]):
            self._running = False
            signal.raise_signal(signal.SIGINT)


def main(work: w.Workload, precision: str = "auto") -> None:
    settings = {
        "env.protocol": "noop",
        "exploration": {"epsilon_start": w.EPSILON, "epsilon_end": w.EPSILON},
        "replay": {"capacity": w.CAPACITY if work.device == "cpu" else "1M", "min_size": w.WARM_UP_STEPS},
        "replay.ratio": work.ratio,
        "learner": {"batch_size": work.batch_size, "learning_rate": w.LEARNING_RATE, "precision": precision},
        "learner.target_period_updates": w.TARGET_PERIOD_UPDATES,
        "runtime.metrics_every_seconds": 0.25,
    }
    meter = w.Meter(work)
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(qfleet.Interrupted):
            placement = {"device": work.device, "run": folder}
            qfleet.train(work.game, preset="dqn-adam", settings=settings, progress=Metered(meter), **placement)
        bf16 = json.loads(Path(folder, "provenance.json").read_text())["hardware"]["bf16"]
    meter.report("qfleet", "bf16" if bf16 else "fp32")


if __name__ == "__main__":
    main(w.Workload.from_arguments(), *sys.argv[2:])

"""Runs `adageo`, and signals it at a trigger: `python -m tests.support.interrupted TRIGGER ...`."""

import itertools
import os
import signal
import sys

from adageo_jax.cli.main import main


def send_signal_after(owner, name, call_count, signal_number):
    function, count = getattr(owner, name), itertools.count(1)

    def call_and_signal(*args, **kwargs):
        result = function(*args, **kwargs)
        if next(count) == call_count:
            os.kill(os.getpid(), signal_number)
        return result

    setattr(owner, name, call_and_signal)


if __name__ == "__main__":
    from orbax.checkpoint import CheckpointManager

    from adageo_jax.eval.runs import RunWriter
    from adageo_jax.policy import checkpoint
    from adageo_jax.train.initialization import ModelInitializer
    from adageo_jax.train.trainer import Trainer

    TRIGGERS = {
        "term at step 9": (Trainer, "run_train_step", 9, signal.SIGTERM),
        "term while loading": (ModelInitializer, "load_weights", 1, signal.SIGTERM),
        "kill at step 9": (Trainer, "run_train_step", 9, signal.SIGKILL),
        "kill within the second state": (CheckpointManager, "save", 2, signal.SIGKILL),
        "kill within the first checkpoint": (checkpoint, "_compute_checksums", 1, signal.SIGKILL),
        "kill after five episodes": (RunWriter, "add", 5, signal.SIGKILL),
    }
    if sys.argv[1] != "never":
        send_signal_after(*TRIGGERS[sys.argv[1]])
    sys.exit(main(sys.argv[2:]))

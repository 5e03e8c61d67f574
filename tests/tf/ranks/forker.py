"""Runs a job for each line of its input. The ranks are forked from this process, which has imported
Keras and its back end, and so they start at once."""

import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import gradsum.keras

PATIENCE = 240


def be_rank(function, arguments, variables, log):
    os.environ.update({name: str(value) for name, value in variables.items()})
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    gradsum.keras.init()
    function(*arguments)


def run(folder, name, arguments, size, variables):
    module, function = name.split(".")
    function = getattr(importlib.import_module(module), function)
    logs = [folder / str(rank) for rank in range(size)]
    processes = [
        multiprocessing.get_context("fork").Process(
            target=be_rank, args=(function, arguments, variables | {"DMLC_WORKER_ID": rank}, log)
        )
        for rank, log in enumerate(logs)
    ]
    for process in processes:
        process.start()
    deadline = time.monotonic() + PATIENCE
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()
    return [(each.exitcode, log.read_text()) for each, log in zip(processes, logs, strict=True)]


for line in sys.stdin:
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(run(Path(folder), *json.loads(line))), flush=True)

"""Run random kernels on devices, and compare each with CPython's run of the same text.

Each failure is shrunk and saved as a test. The exit status is 1 if there was any.
"""

import argparse
import collections
import functools
import itertools
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
from pathlib import Path

from fuzz_compare import INTERPRETERS, Difference, can_run, compare, is_promised, open_device
from fuzz_numbers import Undefined
from fuzz_programs import Case, generate
from fuzz_shrink import shrink

_TEST = '''\
# {title}
# Run it with: scripts/fuzz --replay THIS_FILE --devices {device}, or from tests/fuzz with pytest.
from fuzz_compare import check

CASE = """
{text}"""


def test_case():
    check(CASE, "{device}")
'''


def _save(options, number, device, text, what):
    path = (
        options.out / f"test_seed{options.seed}_case{number}_{device.replace(':', '').replace('-', '_')}.py"
    )
    options.out.mkdir(parents=True, exist_ok=True)
    title = f"Seed {options.seed}, case {number}, on {device}: {what.strip().splitlines()[0]}"
    path.write_text(_TEST.format(title=title, device=device, text=text))
    return f"case {number} on {device}: {what.strip()[:1500]}\n    saved as {path}"


def _work(options, connection):
    """Runs the cases that it is sent. It says where it is, as a driver may crash or hang."""
    for device in options.devices:
        open_device(device)
    for number in iter(connection.recv, None):
        case, shrunk = generate(options.seed, number), False
        for device in (name for name in options.devices if can_run(case.text, name)):
            connection.send(("start", device, 0))
            try:
                difference = compare(case.text, device, case.programs)
            except Undefined:
                continue  # It faults at this device's subgroup size.
            connection.send(("ran", device, len(case.programs)))
            if difference and (difference.kind != "wrong" or is_promised(case.text, device)):
                attempt = functools.partial(compare, name=device)
                text = case.text if shrunk else shrink(case, attempt, difference, options.shrink)
                difference, shrunk = compare(text, device) or difference, True
                connection.send(("failed", device, _save(options, number, device, text, difference.detail)))
            elif difference:
                connection.send(("excused", device, f"case {number} on {device}: {difference.detail}"))
        connection.send(("done", None, 0))


class _Worker:
    def __init__(self, options):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(options, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.number, self.device, self.heard = None, None, time.monotonic()

    def receive(self):
        try:
            message = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return "lost", self.device, f"the process ended with status {self.process.exitcode}"
        self.device, self.heard = message[1], time.monotonic()
        return message


class _Campaign:
    def __init__(self, options):
        self.options, self.numbers, self.began = options, itertools.count(options.first), time.monotonic()
        self.counts = {what: collections.Counter() for what in ("ran", "failed", "excused", "seconds")}
        self.workers, self.cases = [], 0

    def _employ(self, worker=None):
        if min(self.counts["ran"][device] for device in self.options.devices) < self.options.programs:
            worker = worker or _Worker(self.options)
            worker.number = next(self.numbers)
            worker.connection.send(worker.number)
            self.workers.append(worker)
        elif worker:
            worker.connection.send(None)

    def _hear(self, worker):
        since = worker.heard
        what, device, detail = worker.receive()
        if what == "ran":
            self.counts["ran"][device] += detail
            self.counts["seconds"][device] += worker.heard - since
        elif what == "lost":
            if device is None:
                sys.exit(f"a worker failed outside any device: {detail}")
            text = generate(self.options.seed, worker.number).text
            detail = _save(self.options, worker.number, device, text, detail)
        if what in ("failed", "excused", "lost"):
            self.counts["excused" if what == "excused" else "failed"][device] += 1
            print(
                "WGSL allows, as it has NaN or infinity:" if what == "excused" else "FAILED",
                detail,
                flush=True,
            )
        if what in ("done", "lost"):
            self.cases += 1
            self.workers.remove(worker)
            self._employ(worker if what == "done" else None)

    def _progress(self):
        ran = ", ".join(f"{device} {self.counts['ran'][device]}" for device in self.options.devices)
        seconds, failures = time.monotonic() - self.began, self.counts["failed"].total()
        print(f"{seconds:5.0f} s: {self.cases} cases; programs: {ran}; {failures} failures", flush=True)

    def run(self):
        for _ in range(self.options.jobs):
            self._employ()
        shown = time.monotonic()
        while self.workers:
            ready = multiprocessing.connection.wait([worker.connection for worker in self.workers], 1)
            for worker in list(self.workers):
                if worker.connection in ready:
                    self._hear(worker)
                elif time.monotonic() - worker.heard > self.options.patience + self.options.shrink:
                    worker.process.kill()
            if time.monotonic() - shown > max(5, (shown - self.began) / 10):
                shown = time.monotonic()
                self._progress()
        self._progress()
        for process in multiprocessing.active_children():
            process.join(10)
        print(f"Seed {self.options.seed}, cases {self.options.first} to {next(self.numbers) - 1}:")
        print(f"{'device':14}{'programs':>10}{'failures':>10}{'excused':>10}{'seconds':>10}")
        for device in self.options.devices:
            print(f"{device:14}" + "".join(f"{count[device]:10.0f}" for count in self.counts.values()))
        return bool(self.counts["failed"].total())


def _compare_apart(text, name, patience):
    """In a process of its own, so that a crash or a hang is a difference like any other."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        try:
            return pool.apply_async(compare, (text, name)).get(patience)
        except multiprocessing.TimeoutError:
            return Difference("lost", "the driver crashed or hung")


def _replay(options):
    exec(options.replay.read_text(), names := {})
    for device in options.devices:
        attempt = functools.partial(_compare_apart, name=device, patience=options.patience)
        difference = attempt(names["CASE"])
        print(f"{device}: {difference.detail if difference else 'agrees with CPython'}", flush=True)
        if difference:
            attempt = attempt if difference.kind == "lost" else functools.partial(compare, name=device)
            print(shrink(Case(names["CASE"], ()), attempt, difference, options.shrink))
            return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--programs", type=int, default=200, help="run at least this many on each device")
    add("--seed", type=int, default=0)
    add("--first", type=int, default=0, help="the number of the first case")
    add("--devices", default="opencl,webgpu", help="interpreter and optimized always run too")
    add("--jobs", type=int, default=1)
    add("--shrink", type=float, default=20, help="the seconds to spend on shrinking each failure")
    add("--patience", type=float, default=120, help="the seconds after which a driver counts as hung")
    add("--out", type=Path, default=Path("fuzz-failures"), help="where failures go")
    add("--replay", type=Path, help="run one saved failure instead, and shrink it further")
    options = parser.parse_args()
    options.devices = list(dict.fromkeys([*INTERPRETERS[:2], *filter(None, options.devices.split(","))]))
    # No kernel is seen twice, so caches would only fill the disk.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.environ.update(FOURFOLD_CACHE_DIR=scratch, POCL_CACHE_DIR=scratch, CUDA_CACHE_DISABLE="1")
        os.environ.update(
            MESA_SHADER_CACHE_DISABLE="true", __GL_SHADER_DISK_CACHE="0", OPENBLAS_NUM_THREADS="1"
        )
        return _replay(options) if options.replay else _Campaign(options).run()

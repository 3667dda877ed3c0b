"""Each program runs under the bare line and under hvdlaunch, and a user sees no difference."""

import signal

import pytest

from tests.parity.twins import Case, each_way

SRUNS = ("srun", "gloo", "srun line")  # mpirun ends the other ranks when one fails, and so it does under us
SAVED = "part 6"
BUSIEST = "--set hang.start=2s --set hang.stall=2s"
SLOW_READER = "{} | while head -c 20000 >../piece && [ -s ../piece ]; do cat ../piece; sleep 0.5; done"


def warn(job):
    job.signal_launcher(signal.SIGUSR1)


def meddle(number, node="node2"):
    return lambda job: job.signal_agent(number, node)


def warn_without_agent(number):
    return lambda job: (job.signal_agent(number), warn(job))


CASES = (
    # On the way out
    Case("save_in_thread.py 75", SAVED, 75, core=("mpirun", "gloo")),
    Case("save_in_thread.py 0", SAVED),
    Case("save_in_executor.py", SAVED, 3),
    Case("save_in_process.py", SAVED, 4),
    Case("save_at_exit.py", SAVED, 1, core=("srun",)),
    Case("save_in_finally.py", SAVED, 1),
    Case("save_after_a_pause.py", "part 1", 75),
    Case("one_saves_after_failure.py", "part 14", 7, SRUNS, core=("gloo",)),
    Case("one_computes_after_failure.py", "part 1", 7, ("gloo",)),
    Case("one_ends_early.py", "part 1"),
    Case("slow_exit.py", "no key 'lrr'", 1, core=("mpirun",)),
    Case("exit_status.py code", "leaving", 42),
    Case("exit_status.py wide", "leaving", 0),
    Case("exit_status.py raw", "leaving", 9),
    Case("exit_status.py killed", "leaving", 137),
    Case("own_excepthook.py", "tracked KeyError('label') in <module>", 1),
    Case("stops_early.py", "part 1"),
    Case("takes_failure_back.py", "part 1"),
    Case("unclosed_file.py", "loss 0.1"),
    Case("save_in_thread.py 75", SAVED, 75, wrapper="wrapper.sh", name="save behind a wrapper"),
    Case("horovod_saves.py", "sum [4, 6] of 2", 75),
    # Children, jobs and steps
    Case("upload_in_child.py", SAVED, linger=7, core=("mpirun",)),
    Case("upload_detached.py", SAVED, linger=7),
    Case("upload_after_failure.py", SAVED, 5, linger=7),
    Case("daemonise.py", SAVED, linger=7, core=("mpirun line",)),
    Case("queues_eval.py", "done", core=("mpirun",)),
    Case("starts_step.py", SAVED, linger=7),
    Case("step_fails.py", "part 1"),
    *(Case(f"data_loaders.py {method}", "loaded 285") for method in ("fork", "spawn", "forkserver")),
    Case("worker_fails.py", "trained"),
    # The hook
    Case("fork.py", "forked with 1 thread", python="python313", core=("gloo",)),
    Case("closes_descriptors.py", SAVED, options=BUSIEST, core=("mpirun",)),
    Case("closes_streams.py", "part 3"),
    Case("redirects_output.py", "step 1"),
    Case("churns_garbage.py", "trained", options=BUSIEST, core=("srun",)),
    *(Case(f"restarts_itself.py {line} 'a b'", "'a b']") for line in ("argv", "orig_argv", "proc")),
    Case("looks_at_itself.py --lr 1", "threads 1", core=("srun line",)),
    Case("uses_alarms.py", "timed out"),
    Case("waits_for_any_child.py", "no children"),
    # Input and output
    Case("stays_quiet.py", "trained", options=BUSIEST),
    Case("prints_a_lot.py 200000", "line 0199999"),
    Case("prints_a_lot.py 2000", "line 0001999", shell=SLOW_READER, name="slow reader", core=("gloo",)),
    Case("prints_odd_bytes.py", "yyy\nend"),
    Case("progress_bar.py", "\rstep 3/5\rstep 4/5"),
    Case("reads_input.py", r"read 'lr: 0.1\n'", shell="echo 'lr: 0.1' | {}"),
    # Signals
    Case("catches_signals.py", "rank 1: got ['SIGUSR1']", act=warn, core=("mpirun",)),
    Case("waits_for_signal.py", "rank 1: got SIGUSR1", act=warn),
    Case("saves_on_signal.py", "part 4", 75, act=warn),
    # Our own failures
    Case("trains_on.py", "trained", act=meddle(signal.SIGKILL), name="agent killed"),
    Case("trains_on.py", "trained", act=meddle(signal.SIGKILL, "node1"), name="first agent killed"),
    Case("trains_on.py", "trained", act=meddle(signal.SIGSTOP), name="agent stopped", core=("gloo",)),
    Case("trains_on.py", "trained", act=meddle(signal.SIGKILL, None), name="agents' step killed"),
    Case(
        "saves_on_signal.py", "part 4", 75, SRUNS, act=warn_without_agent(signal.SIGSTOP),
        name="agent stopped, warned",
    ),
    Case(
        "catches_signals.py", "got ['SIGUSR1']", act=warn_without_agent(signal.SIGKILL),
        name="agent killed, warned", core=("mpirun",),
    ),
)  # fmt: skip


@pytest.mark.twins
@each_way(*CASES)
def test_same_as_the_bare_line(jobs, case, way):
    bare, ours = jobs(case, way, bare=True), jobs(case, way)
    assert bare.status == case.status and bare.shows(case.shows), bare.said
    assert ours.seen() == bare.seen(), ours.said
    assert "Segmentation" not in ours.said
    assert ours.said.count("hvdlaunch's agent on") == ("agent" in case.name), ours.said

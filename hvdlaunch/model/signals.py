"""The signals that the supervisor and the agents catch."""

import signal

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# Those that people give to sbatch's --signal. Each would end a process that did not catch it.
PASSED_ON = (
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGXCPU,
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
)

# Open MPI's daemon passes these signals to its ranks. Where Slurm signals every process of a step, and not
# only its tasks, the ranks would get them twice.
DEAF_DAEMONS = {
    "OMPI_MCA_orte_launch_agent": "env --block-signal=USR1,USR2 orted",
    "PRTE_MCA_prte_launch_agent": "env --block-signal=USR1,USR2 prted",
}

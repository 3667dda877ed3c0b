"""How the time and the memory for reading a job script grow with its size.

usage: python benchmarks/script_size.py [--kib N] [--command lint|wrap|submit] [--hvdlaunch PATH] [SHAPE...]

Each shape is read at a quarter of the size and at the whole, by the installed command. Growth is the ratio of
the two costs, less that of a tiny script: 4 is in step with the size, and 16 is its square.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

HEAD, LAUNCH = "#!/bin/bash\n#SBATCH -N 2\n", "\nsrun python train.py\n"
COMMANDS = {"lint": ["lint"], "wrap": ["wrap", "--diff"], "submit": ["submit", "--dry-run"]}
MAX_BYTES = 4 * 2**30

# What comes first, what is repeated with @ as its number, and what closes the whole or each of them.
SHAPES = {
    "cp lines": ("", "cp /data/set/part-@.tar /scratch/@\n", ""),
    "short commands": ("", "a\n", ""),
    "one long line": ("cp", " part-@.tar", " /scratch"),
    "one long word": ("echo ", "abcdefgh", ""),
    "one long string": ('echo "', "$v@ $(a) ", '"'),
    "one long launch": ("srun python a.py", " --key@ $v", ""),
    "launcher's options": ("mpirun", " -x A@=1 --own@", " python a.py"),
    "and-list": ("", "cp a@ b >log && ", ":"),
    "pipeline": ("", "cat a@ | ", "cat"),
    "launches": ("", "srun -n 2 python a.py --seed @\n", ""),
    "mpirun launches": ("", "mpirun -np 2 python a.py --seed @\n", ""),
    "launches on a line": ("", "srun a@; ", ""),
    "nested launchers": ("", "srun torchrun --nnodes 2 a@.py\n", ""),
    "variables": ("", "export NAME_@=$HOME/@\n", ""),
    "NCCL variables": ("", "NCCL_DEBUG=INFO\nexport NCCL_OWN_@=1\n", ""),
    "one variable": ("C=srun\n", 'C="$C @"; $C a\n', ""),
    "evaluated variable": ("", 'C="cd @ && srun a"; eval $C\n', ""),
    "many choices": ("for v in {a..z} a b c d e f g h i j; do :; done\n", "cp $v$v$v$v @\n", ""),
    "functions": ("", "f@() { srun a; }\n", ""),
    "code in strings": ("", "f@() { bash -c 'srun a@'; }\n", ""),
    "one here-document": ("cat >f <<E\n", "line @ of $HOME\n", "E"),
    "one for a shell": ("bash <<E\n", "cp $HOME/a@ b\n", "srun a\nE"),
    "launchers in a text": ("ssh a <<E\n", "srun a@\n", "E"),
    "here-documents": ("", "cat >f@ <<E\n  \\$a $b\n  \nE\n", ""),
    "directives": ("", "#SBATCH --comment@=a\n", ""),
    "late directives": ("", "a\n#SBATCH -t 5\n", ""),
    "comments": ("", "# hvdlaunch: disable=crlf \\\n", ""),
    "CRLF": ("", "cp /data/set/part-@.tar /scratch/@\r\n", ""),
    "sourced files": ("", "source ./other.sh @\nsource ./other@.sh\n", ""),
    "nested $(": ("echo ", "$(a ", None, ")"),
    'nested "$(': ("echo ", '"$(a ', None, ')"'),
    "nested ${": ("srun ", "${a:-", None, "}"),
    "nested functions": ("", "f@() {\n", None, "a\n}\n"),
    "nested if": ("", "if a; then\n", None, "a\nfi\n"),
    "unclosed $(": ("", "$(a ", ""),
    "unclosed [[": ("", "[[ a ", ""),
    "unclosed quotes": ("", "a ` \" ' ${ ", ""),
    "unclosed <<": ("", "<<E@\n", ""),
    "stray words": ("", "fi ) srun done }\n", ""),
}


def script(shape, size):
    first, repeated, last, *closing = SHAPES[shape]
    parts, length = [], 0
    while length < size:
        parts.append(repeated.replace("@", str(len(parts))))
        length += len(parts[-1]) + len("".join(closing))
    return HEAD + first + "".join(parts) + (closing[0] * len(parts) if closing else last) + LAUNCH


def cost(argv, text, patience):
    """CPU seconds, peak MB, and how it ended."""

    def limit():
        resource.setrlimit(resource.RLIMIT_CPU, (patience, patience))
        resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))

    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as said:
        Path(folder, "job").write_text(text)
        Path(folder, "other.sh").write_text("cp a b\n" * (len(text) // 70) + LAUNCH)
        child = subprocess.Popen(
            [*argv, "job"], cwd=folder, stdout=subprocess.DEVNULL, stderr=said, preexec_fn=limit
        )
        _, status, usage = os.wait4(child.pid, 0)
        said.seek(0)
        errors = said.read()
    end = "refused" if b"the limit" in errors else "read"
    end = "GAVE UP" if os.WIFSIGNALED(status) else "CRASHED" if b"Traceback" in errors else end
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, end


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", default=list(SHAPES))
    parser.add_argument("--kib", type=int, default=1024)
    parser.add_argument("--command", choices=COMMANDS, default="submit")
    parser.add_argument("--hvdlaunch", default=Path(sys.executable).with_name("hvdlaunch"))
    parser.add_argument("--patience", type=int, default=60, help="CPU seconds for one reading")
    args = parser.parse_args()
    argv = [args.hvdlaunch, *COMMANDS[args.command]]
    base = min(cost(argv, HEAD + LAUNCH, args.patience) for _ in range(3))
    print(f"{'':20} {'CPU s':>6} {'growth':>6} {'MB':>6} {'growth':>6}")
    ends = set()
    for shape in args.shapes:
        small, large = (cost(argv, script(shape, args.kib * part), args.patience) for part in (256, 1024))
        # Below these floors a difference is noise.
        time, memory = (
            max(large[i] - base[i], low) / max(small[i] - base[i], low) for i, low in ((0, 0.1), (1, 2))
        )
        print(f"{shape:20} {large[0]:6.1f} {time:6.1f} {large[1]:6.0f} {memory:6.1f}  {large[2]}", flush=True)
        ends.add(large[2])
    return int(bool(ends - {"read", "refused"}))


if __name__ == "__main__":
    sys.exit(main())

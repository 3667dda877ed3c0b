"""Each place where a launcher's word can stand. A real shell runs the script before and after."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.wrapping import HEADER, run_script, wrapped

RUN = {
    "each launcher": "srun a; mpirun b; mpiexec c; horovodrun d; torchrun e",
    "continuation": "mpirun \\\n  -np 2 \\\n  python 'a b'",
    "continuation before the launcher": "SETTING=1 \\\n  srun a",
    "comment that ends in a backslash": "# mpirun -np 2 \\\nsrun a",
    "lone backslash on the line before": "echo a\n\\\nsrun a",
    "condition and branches": "if srun a; then srun b; else srun c; fi; ! srun d || srun e",
    "case": "case srun in mpirun) mpirun a ;; srun) srun b ;; esac",
    "loops": "for i in 1 2; do srun $i; done; printf '1\\n2\\n' | while read n; do srun $n; done",
    "function": 'train() { srun python "$@"; }; train "a b"; train c',
    "function with a launcher's name": 'srun() { command srun --label "$@"; }; srun a',
    "variable": 'START="srun --label"; $START a; ${START} b',
    "variable in pieces": 'C=mpirun; C="$C -np 2"; C+=" -x A"; D="$C python"; $D a',
    "variable set after its function": 'f() { local c="$L -n 1"; $c a; }; L=srun; f',
    "array": 'C=(srun -n 2); C+=(--comment "a b"); "${C[@]}" python',
    "array that starts empty": 'C=(); C+=(srun); C+=(-l); "${C[@]}" python',
    "default": "${START:-srun -l} a; X=${X:-mpirun}; $X b",
    "command -v": 'M=$(command -v mpirun); "$M" a; `which srun` b; $(which mpiexec) c',
    "loop variable": "for l in srun mpirun; do $l a; done",
    "variable that a module sets": "$MPIRUN a",
    "variable with a carrier": 'C="env SETTING=1 srun"; $C a',
    "carrier in a variable": 'T="timeout 5"; $T srun a',
    "time": "time -p SETTING=1 srun a; time { srun b; }; time (srun c)",
    "env": "env -u X SETTING=1 srun a",
    "timeout": "timeout -k 5 --signal TERM 60 srun a",
    "nohup, nice and stdbuf": "nohup nice -n 5 stdbuf -oL srun a",
    "exec": "exec srun a",
    "flock": "flock lock srun a; flock -x -w 5 lock mpirun b; flock lock -c 'srun \"c d\"'",
    "torch's modules": "python -m torch.distributed.launch a; python -u -m torch.distributed.run b",
    "module in a variable": 'P=python; $P -m torch.distributed.run a; L="$P -m torch.distributed.run"; $L',
    "torch's module in a string": "P=python; bash -c \"$P -m torch.distributed.launch a\"",
    "full path": 'bin/srun a; "$PWD/bin/mpirun" b; $PWD/bin/mpiexec c',
    "quoted or escaped": "echo a\n\\srun a; 'srun' b",
    "substitutions": 'echo "[$(srun a)]" `srun b`; cat <(srun c); x=`srun d`; echo "`srun e`"',
    "backticks on two lines": "a=`echo 1`\nb=`echo ${a} | wc -l`\nsrun $b",
    "pipes and redirections": "srun a 2>&1 | tee log; srun >log b c; >log srun d; cat log",
    "background": 'srun a & wait "$!"',
    "eval": "eval srun a; eval 'srun \"b c\"'; eval \"cd . && srun 'd e' | cat\"",
    "eval of a variable": "C='srun \"a b\" | cat'; echo $C; eval $C; eval \"$C\"; bash -c \"$C\"",
    "eval of a longer variable": 'C="cd . && SETTING=1 srun a; srun b"; eval "$C"',
    "bash -c": "bash -c 'srun \"a b\"'; sh -ec \"srun \\\"c d\\\" $(srun e | wc -l)\"",
    "bash -c twice over": "bash -c \"bash -c 'srun a'\"; bash -c 'bash -c \"srun b\"'",
    "bash -c after the launcher": "srun bash -c 'torchrun \"a b\"; echo $X'",
    "exported for the tasks": 'export L="torchrun --nnodes 2"; C="$L a"; srun bash -c "$C"',
    "trap": "trap 'srun a' EXIT",
    "here-document for a shell": "n=1; bash <<EOF\nsrun $n \\$n\nEOF\nbash -s x <<'EOF'\nsrun $1\nEOF",
    "here-document in a pipe": "cat <<-EOF | sh\n\tsrun a\n\tEOF",
    "here-string": "bash <<<'srun a'",
    "stored here-document": 'f=step.sh; cat >"$f" <<EOF\nsrun a\nEOF\nchmod +x $f; ./step.sh; . ./$f',
    "filled-in here-document": "cat <<EOF\n  $(srun a) `srun b`\nEOF\nbash <<EOF\necho $(srun c)\nEOF",
    "launch after an odd here-document": "cat >f <<EOF\n  \\$a $b\n  \nEOF\nsrun a",
    "here-document as a comment": "<<END\nsrun isn't (run\nEND\nsrun a",
    "job piped to sbatch": "sbatch <<EOF\n#!/bin/bash\n#SBATCH -N 2\nsrun \\$# a\nEOF",
    "job stored for sbatch": "cat >j <<-'EOF'\n\t#!/bin/sh\n\t#SBATCH -N 2\n\tsrun a\n\tEOF\nsbatch j",
    "strict mode": "set -euo pipefail; STATUS=3 srun a | cat; echo never",
    "purged PATH": 'S=$PWD/bin/srun; PATH=/nowhere; $S a',
    "text that is not ASCII": "echo 'größe ☃'; srun 'é'",
    "trailing backslash": "srun a \\\n",
}  # fmt: skip

ONLY_NAMED = {
    "comment": "# srun a\necho b # mpirun c",
    "echo, which and module": 'echo srun a "mpirun b"; which mpirun; command -v srun; module load mpirun',
    "argument": "python train.py --launcher srun -n 2; ./prepare --launcher srun --fast",
    "case pattern": "case $1 in srun|mpirun) echo a ;; esac",
    "printed here-document": "cat <<EOF\nsrun a\nEOF",
    "stored here-document": "cat >notes <<'EOF'\nsrun $(srun a)\nEOF\ncp notes more",
    "variable that is only shown": 'C="srun a"; echo $C',
    "longer names": "my-srun a; srun.sh b; srun_all c; srun=1",
    "bare python": "python train.py",
}

REPORTED = {
    "ibrun": ("ibrun -np 4 python a.py", "unknown"),
    "deepspeed": ("deepspeed --num_gpus 4 a.py", "unknown"),
    "container": ("apptainer exec --nv a.sif horovodrun -np 4 python a.py", "container"),
    "container and variable": ('M=(mpirun -np 2); docker exec box "${M[@]}" a', "container"),
    "container and here-document": ("singularity exec a.sif bash <<EOF\nmpirun a\nEOF", "container"),
    "ssh": ("ssh node1 'mpirun a'", "argument"),
    "profiler": ("map --profile srun a", "argument"),
    "function that runs its arguments": ('retry() { "$@" || "$@"; }; retry srun a', "argument"),
    "sbatch --wrap": ('sbatch --wrap="srun a"', "argument"),
    "echo into a shell": ("echo 'srun a' >f; bash f", "argument"),
    "here-document that is edited": ("sed s/a/b/ <<EOF | bash\nsrun a\nEOF", "input"),
    "here-document in a variable": ("c=$(cat <<EOF\nsrun a\nEOF\n)", "input"),
    "stored job": ("cat >j <<EOF\n#!/bin/bash\n#SBATCH -N 2\nsrun a\nEOF", "input"),
    "exported by name": ("export XRUN=srun; ./go", "exported"),
    "exported": ('export START="srun -l"; ./go', "exported"),
    "variable or function": ('f() { :; }; L=""; [ $1 ] && L=srun; $L f', "shell-only"),
    "alias": ("shopt -s expand_aliases; alias srun=x\nsrun a", "shell-only"),
    "variable both run and evaluated": ('C="cd x && srun a"; C=true; $C; eval $C', "evaluated"),
    "ANSI-C string": ("bash -c $'srun a\\n'", "syntax"),
    "broken syntax": ("if srun a; then ((( fi", "syntax"),
}


def assert_same_but_pinned(body, options=(), shell="bash", header=HEADER):
    result = wrapped(header + body, options)
    before, after = (
        run_script(each.data, shell, MPIRUN="mpirun -q") for each in (result.before, result.after)
    )
    label = "pinned" + "".join(f"<{word}>" for word in options)
    assert before.calls
    assert after.calls == [label + call.removeprefix("bare") for call in before.calls], after.stderr
    assert (after.stdout, after.returncode) == (before.stdout, before.returncode)
    assert not result.misses


@pytest.mark.parametrize("shape", RUN)
def test_each_launch_is_pinned_and_nothing_else_changes(shape):
    assert_same_but_pinned(RUN[shape])


@pytest.mark.parametrize("shape", ONLY_NAMED)
def test_a_launcher_that_is_only_named_is_left(shape):
    result = wrapped(HEADER + ONLY_NAMED[shape])
    assert (result.after, result.launches, result.misses) == (result.before, [], [])


@pytest.mark.parametrize("shape", REPORTED)
def test_what_cannot_be_wrapped_is_reported(shape):
    body, reason = REPORTED[shape]
    result = wrapped(HEADER + body)
    assert result.after == result.before
    assert reason in {miss.reason for miss in result.misses}
    assert all(miss.line > 2 and miss.message and miss.fix for miss in result.misses)


def test_a_variable_that_holds_no_launcher_today_runs_as_it_did():
    result = wrapped(HEADER + 'L=""; [ "$MANY" ] && L=srun; $L printf "%s," a b')
    assert "--as-written -- $L" in result.after.chars
    assert run_script(result.after.data).stdout == "a,b,"


def test_a_launch_that_starts_a_container_is_wrapped_but_the_one_inside_is_reported():
    result = wrapped(HEADER + "srun -n1 apptainer exec a.sif \\\n  mpirun python a.py\n")
    assert result.after.chars.endswith("-- srun -n1 apptainer exec a.sif \\\n  mpirun python a.py\n")
    assert [(miss.line, miss.reason) for miss in result.misses] == [(4, "container")]


@pytest.mark.parametrize("call", ["source ./train.sh", '. "$(dirname "$0")/train.sh"', "bash train.sh"])
def test_a_launch_in_another_file_is_named(call):
    Path("train.sh").write_text("echo\nsrun python a.py\n")
    (miss,) = wrapped(HEADER + call).misses
    assert (miss.line, miss.message) == (3, "it runs another file, which has a launch at train.sh:2")


@pytest.mark.parametrize("shell", ["sh", "zsh"])
def test_other_bourne_shells(shell):
    assert_same_but_pinned(
        "set -eu\nif srun a; then mpirun 'b c'; fi", shell=shell, header=f"#!/bin/{shell}\n"
    )


@pytest.mark.parametrize("shebang", ["/bin/csh", "/bin/tcsh -f", "/usr/bin/env -S fish -l"])
def test_other_languages_are_refused_line_by_line(shebang):
    result = wrapped(f"#!{shebang}\n#SBATCH -N 2\n# srun\nsrun python a.py\n")
    assert result.after == result.before
    assert [(miss.line, miss.reason) for miss in result.misses] == [(4, "language")]


NESTINGS = [
    "function",
    "eval",
    "bash -c twice over",
    "here-document for a shell",
    "eval of a longer variable",
]


@settings(max_examples=30)
@given(
    st.lists(st.sampled_from([*"'\"\\$` #*;!é{", " -- ", "$(x)", "a"]), max_size=6), st.sampled_from(NESTINGS)
)
def test_any_option_value_survives_any_quoting(pieces, shape):
    assert_same_but_pinned(RUN[shape], ["--setup", "x" + "".join(pieces)])


PIECES = [
    *"\n\n;|&()'\"`\\{}# \r",
    "srun a",
    "$L",
    "L=srun",
    "eval ",
    "bash -c ",
    "bash <<E\n",
    "\nE\n",
    "$(",
    "é",
]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PIECES), max_size=14))
def test_any_text_can_be_wrapped_and_restored(pieces):
    result = wrapped(HEADER + "".join(pieces))
    assert (result.after != result.before) == bool(result.launches)

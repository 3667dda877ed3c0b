import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hvdlaunch
from hvdlaunch import InputError
from hvdlaunch.jobs.sweep import parse_axis, trial_command
from hvdlaunch.jobs.sweep_file import read_trials
from hvdlaunch.model.spec import Sweep

CLEAN = Sweep(("lr", "batch", "model"), (("0.1", "32", "a b"), ("0.01", "64", "é")))
SAVED = {
    "clean": "lr,batch,model\n0.1,32,a b\n0.01,64,é\n",
    "excel": "\ufefflr,batch,model\r\n0.1,32,a b\r\n0.01,64,é\r\n,,\r\n",
    "typed": "# first try\n--lr, --batch, --model\n\n0.1, 32, a b \n# 1, 2, off\n0.01, 64, é",
    "german": "lr;batch;model\n0,1;32;a b\n0,01;64;é\n",
    "hint": "sep=;\nlr;batch;model\n0.1;32;a b\n0.01;64;é\n",
    "tabs": "lr\tbatch\tmodel\n0.1\t32\ta b\n0.01\t64\té\n",
    "quoted": '"lr","batch","model"\n"0.1","32","a b"\n"0.01","64","é"\n',
    "title and margin": ",Trials of May,,,\n,,,,\n,lr,batch,model,\n,0.1,32,a b,\n,0.01,64,é,\n",
    "title of one word": "Trials\nlr;batch;model\n0.1;32;a b\n0.01;64;é\n",
    "spaces outside quotes": '" lr" , batch, "model"\n0.1, 32, "a b" \n0.01, 64, "é"\n',
    "ruled": "lr | batch | model\n---|---|---\n0.1 | 32 | a b\n0.01 | 64 | é\n",
    "two files joined": "lr,batch,model\n0.1,32,a b\nlr,batch,model\n0.01,64,é\n",
}
MISTAKES = {
    "lr,batch\n0,1,32\n": "t.csv:2: '32' is in a column that has no name",
    "lr,batch\n0.1\n": "t.csv:2: 1 of 2 values",
    "lr,lr\n1,2\n": "two columns are named lr",
    "0.1,32\n0.01,64\n": "t.csv:1: '0.1' cannot be an option's name",
    "learning rate,batch\n1,2\n": "'learning rate' cannot be",
    "lr;steps\n0,1;1,000\n": "t.csv:2: steps is 1,000, which could be read in two ways",
    "lr;steps\n0,1;25.000\n": "t.csv:2: steps is 25.000, which could be read in two ways",
    'lr,batch\n"0.1,32\n0.2,64\n': "t.csv:2: a quote is not closed",
    "layers\tbatch\n64,64\t32\n": "t.csv:2: layers is 64,64, which could be a number or a list",
    "lr;gpus\n0,01;0,1\n": "t.csv:2: gpus is 0,1, which could be a number or a list",
    "beta;lr\n0.9;0.1\n0,8;0.1\n": "t.csv:3: beta is 0,8, which could be a number or a list",
    '"beta";"batch"\n"0,9";"32"\n': "t.csv:2: beta is 0,9, which could be a number or a list",
    "lr\tlayers\n0.1\t128,256\n": "t.csv:2: layers is 128,256, which could be read in two ways",
    'lr\tsteps\n0.1\t"1,000,000"\n': "t.csv:2: steps is 1,000,000, which could be read in two ways",
    "betas,seed\n[0.9,0.99]\n": r"t.csv:2: '\[0.9' opens a bracket",
    **{
        f"modules\nq{mark}v\nk{mark}o\n": "t.csv:1: modules could be a title, or the header of values"
        for mark in "|;,\t"
    },
    "modules\nall\nq|v\n": "t.csv:1: modules could be a title",
    "My trials\nmodules\nq|v\nk|o\n": "t.csv:2: modules could be a title",
    "modules\ttag\nq|k|v\t\nq|k|o\tb\n": "could be a title",
    'steps,lr\n" 1,000 ",0.1\n': "steps is 1,000, which could be read in two ways",
    "lr,batch\n#REF!,1\n": "spreadsheet's error",
    "lr,batch\n": "there are no trials",
    "": "there are no trials",
}


def plan(*command, **options):
    return hvdlaunch.plan(command or ["true"], profile="h100-ndr", **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_trials(name, encoding):
    text = SAVED[name] if encoding == "utf-8" else SAVED[name].lstrip("\ufeff")
    Path("t.csv").write_bytes(text.encode(encoding))
    assert read_trials(Path("t.csv"))[0] == CLEAN


@pytest.mark.parametrize(("text", "message"), MISTAKES.items())
def test_a_mistake_in_a_file_is_named(text, message):
    Path("t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_trials(Path("t.csv"))


@pytest.mark.parametrize(
    ("text", "trials"),
    [
        ("lr\tlayers\n0.1\t64,64\n", [("0.1", "64,64")]),
        ('lr\tlayers\n0.1\t"64,64"\n', [("0.1", "64,64")]),
        ('seed\tlayers\n1\t"64,64"\n2\t"128,256"\n', [("1", "64,64"), ("2", "128,256")]),
        ("seed|gpus\n1|0,1\n2|0,1,2,3\n", [("1", "0,1"), ("2", "0,1,2,3")]),
        ('lr;layers\n0,01;"64,64"\n0,5;32\n', [("0.01", "64,64"), ("0.5", "32")]),
        ("lr;seed\n2,5E-04;1\n", [("2.5E-04", "1")]),
        ('betas,layers\n"[0.9,0.99]","128, 256"\n', [("[0.9,0.99]", "128, 256")]),
    ],
)
def test_a_comma_is_a_decimal_one_only_where_its_column_shows_that(text, trials):
    Path("t.csv").write_text(text)
    assert list(read_trials(Path("t.csv"))[0].trials) == trials


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ('modules\n"q|v"\n"k;o"\n', ["q|v", "k;o"]),
        ("sep=,\nmodules\nq|v\nk|o\n", ["q|v", "k|o"]),
        ("# Trials\nmodel|optimizer\nvit|adam\n", ["vit"]),
        ('prefix,lr\n" Answer:",0.1\n"Answer:",0.1\n Answer: ,0.1\n', [" Answer:", "Answer:", "Answer:"]),
        ('joiner\n" "\n"--"\n', [" ", "--"]),
    ],
)
def test_what_settles_a_doubt_gives_the_values_as_typed(text, values):
    Path("t.csv").write_text(text)
    assert [trial[0] for trial in read_trials(Path("t.csv"))[0].trials] == values


CELLS = st.text('ab ,;|"-\t', min_size=1, max_size=5)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=3), st.sampled_from(",;\t|"))
def test_text_in_quotes_stays_as_typed(trials, separator):
    with open("t.csv", "w", newline="") as file:
        csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL).writerows([("x", "y"), *trials])
    assert list(read_trials(Path("t.csv"))[0].trials) == trials


@pytest.mark.parametrize(
    "values",
    [
        ["[0.9,0.99]", "[0.8,0.9]"],
        ["(1, 2)", "[[1,2],[3]]", "7"],
        ['{"a":"],","b":1}', "{x,y}"],
        ["Linear(3,4)", "[0,1)", "it's", ":)"],
    ],
)
def test_a_comma_within_brackets_is_part_of_its_value(values):
    assert parse_axis("a=" + ",".join(values)).trials == tuple((value,) for value in values)


ITEMS = st.integers(0, 9) | st.text('a,]"', max_size=3)


@given(st.lists(ITEMS | st.lists(ITEMS, max_size=3), min_size=1, max_size=3, unique_by=repr))
def test_any_lists_stay_whole(lists):
    values = [json.dumps([each]) for each in lists]
    assert parse_axis("a=" + ",".join(values)).trials == tuple((value,) for value in values)


@given(st.text(',;\t"\n #ab01.=\ufeff', max_size=60))
def test_any_file_gives_whole_trials_or_a_message(text):
    Path("t.csv").write_text(text)
    try:
        sweep, _ = read_trials(Path("t.csv"))
    except InputError as error:
        assert error.fix
    else:
        assert {len(trial) for trial in sweep.trials} == {len(sweep.keys)}


@given(st.lists(st.text('ab ,"$={}', min_size=1), min_size=1, unique=True))
def test_quoted_values_reach_the_program_as_they_are(values):
    line = io.StringIO()
    quoting = csv.QUOTE_ALL if {"{", " "} & set("".join(values)) else csv.QUOTE_MINIMAL
    csv.writer(line, lineterminator="", quoting=quoting).writerow(values)
    sweep = parse_axis(f"a={line.getvalue()}")
    assert [trial_command(sweep, n, ["x"]) for n in range(len(values))] == [["x", "--a", v] for v in values]


def test_placeholders_are_filled_once_and_other_braces_stay():
    sweep = Sweep(("lr", "tag", "off"), (("{tag}", "x", ""),))
    command = ["run-{trial}/{lr}", '{"json": 1}', "${lr}", "{other}"]
    assert trial_command(sweep, 0, command) == ["run-0/{tag}", *command[1:], "--tag", "x"]


def test_a_sweep_is_one_array_with_a_limit_and_a_log_for_each_trial(cli):
    Path("t.csv").write_text(SAVED["clean"])
    sweep = ("--sweep", "t.csv", "--sweep", "seed=1,2,3", "--sweep-limit", "4", "-o", "a.log", "-e", "%j.err")
    planned = json.loads(cli("submit", "--json", "--dry-run", "--profile", "h100-ndr", *sweep, "true").stdout)
    assert [planned["directives"][name] for name in ("array", "output", "error")] == [
        "0-5%4",
        "a_%a.log",
        "%j.err",
    ]
    assert planned["trials"][4] == {"lr": "0.01", "batch": "64", "model": "é", "seed": "2"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sweep": "lr=1,,2"}, "a value is empty"),
        ({"sweep": "lr=1,1"}, "1 is there twice"),
        ({"sweep": ["lr=1", "lr=2"]}, "lr is given twice"),
        ({"sweep": "betas=[0.9,0.99],[0.8,0.9"}, r"where the value \[0.8,0.9 ends"),
        ({"sweep": "a='1,2',3"}, "where the value '1 ends"),
        ({"sweep": 'a="1,2'}, 'where the value "1 ends'),
        ({"sweep": "lr"}, "no such file"),
        ({"sweep": "a=1", "plain": True}, "need hvdlaunch in the job"),
        ({"sweep": "a=1", "sbatch": "--array=1-2"}, "an array already"),
        ({"sweep_limit": 2}, "limits nothing"),
        ({"sweep": {key: range(100) for key in "abcdefgh"}}, "the limit is 10,000"),
        ({"sweep": {"a": ["x" * 1000], "b": range(2000)}}, "characters"),
    ],
)
def test_a_bad_sweep_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        plan(**options)


def test_a_site_caps_the_trials(tmp_path, monkeypatch):
    monkeypatch.setenv("HVDLAUNCH_SITE", str(tmp_path))
    (tmp_path / "config.yaml").write_text("site: {max_sweep_trials: 2}\n")
    assert plan(sweep="a=1,2").directive("array") == "0-1"
    with pytest.raises(InputError, match="your site allows 2"):
        plan(sweep="a=1,2,3")

"""The reader's words are those of real bash, or they are marked as unknown."""

import os
import subprocess
from pathlib import Path

import pytest

from gradcheck_harness.core.errors import UsageError
from gradcheck_harness.workloads.megatron.jobs.bash.launch import interpret, read_bash
from gradcheck_harness.workloads.megatron.jobs.bash.notes import ScriptInput
from gradcheck_harness.workloads.megatron.jobs.fit import fit
from gradcheck_harness.workloads.megatron.jobs.job import parse_flags
from gradcheck_harness.workloads.megatron.jobs.unknown import bare, unknowns

from .bash_scripts import HELPERS, script

EXAMPLES = int(os.environ.get("GRADCHECK_BASH_EXAMPLES", "200"))
DRIVER = r"""
python() { shift; printf '%s\37' "$@" >&3; printf '\36' >&3; }
yes_() { echo "${@-y z}"; }
no_() { return 1; }
export -f python
for file_ in cases/*; do
    (set --; . "$file_") </dev/null
    printf '\35' >&3
done 3>&1 >/dev/null
"""


@pytest.fixture(autouse=True)
def _in_a_folder_with_the_helpers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in HELPERS.items():
        Path(name).write_text(text)


def calls_in_bash(scripts):
    """Run all scripts in one bash, and return the arguments of each call of `python` in each."""
    Path("cases").mkdir()
    for number, text in enumerate(scripts):
        Path(f"cases/{number:06}").write_text(text)
    command, variables = ["bash", "-c", DRIVER], {"PATH": os.environ["PATH"]}
    printed = subprocess.run(command, env=variables, capture_output=True, check=True).stdout
    return [
        [call.split("\x1f")[:-1] for call in calls.split("\x1e")[:-1]]
        for calls in printed.decode().split("\x1d")[:-1]
    ]


def calls_as_read(text):
    calls = interpret(text, Path("case"), ScriptInput({})).notes.calls
    return [call.words[2:] for call in calls if call.words[0] == "python"]


def test_within_the_subset_every_word_is_as_in_bash():
    scripts = [script(seed, goes_beyond=False) for seed in range(EXAMPLES)]
    for text, expected in zip(scripts, calls_in_bash(scripts), strict=True):
        calls = calls_as_read(text)
        assert [unknowns(word) for call in calls for word in call if unknowns(word)] == [], text
        assert [list(map(bare, call)) for call in calls] == expected, text


def test_beyond_the_subset_a_word_is_as_in_bash_or_unknown():
    scripts = [script(seed, goes_beyond=True) for seed in range(EXAMPLES)]
    known = 0
    for text, expected in zip(scripts, calls_in_bash(scripts), strict=True):
        try:
            calls = calls_as_read(text)
        except UsageError:
            continue
        known += check_last_calls(calls, expected, text)
    assert known > 3 * EXAMPLES  # Otherwise a reader that knows nothing would pass.


def check_last_calls(calls, expected, text):
    """Compare the calls that end every script, and return how many of them were wholly known."""
    known = 0
    for ours, theirs in zip(calls[-8:], expected[-8:], strict=True):
        end = next((n for n, word in enumerate(ours) if unknowns(word)), None)
        assert list(map(bare, ours[:end])) == theirs[:end], text
        known += end is None
    if all(unknown.is_condition for unknown in unknowns("".join(calls[-1]))):
        flags, real = parse_flags(calls[-1]), parse_flags(expected[-1])
        certain = {flag for flag, words in flags.items() if not unknowns("".join(words))}
        assert real.keys() <= flags.keys(), text
        assert {f: flags[f] for f in certain} == {f: real.get(f) for f in certain}, text
    return known


WITHIN = [
    'A="--seed 1"; A+=" --lr 2"; B=($A "--split" \'9,1\'); run "${B[@]}" --x${#B[@]}',
    "X=7; run --seed $((X > 5 ? X ** 2 % 10 : -1)) --lr $[X*2] --a $(expr $X + 1)",
    'N=abc.tar.gz; run --a ${N%%.*} --b ${N#*.} --c ${N/a/x} --d "${N^^}" --e ${N:1:2}',
    "E=; run --a ${E:-x} --b y${E-x} --c ${U:=z} $U --d ${U:+w} ${E:+--never}",
    'for n in 1 2 {3..4}; do A="$A --a$n"; [ $n = 3 ] && break; done; run $A',
    "n=0; while (( n < 3 )); do n=$((n+1)); A+=(--a$n $n); done; run ${A[@]:2}",
    "f() { local X=$1; shift; run --a $X \"$@\"; }; X=1; f 2 --b 'c d'",
    "declare -A T=([s]=1 [l]=2); K=l; V=K; run --a ${T[$K]} --b ${!V}",
    'M=h; if [[ $M == a* ]]; then X=1; elif [ -n "$M" -a 1 -lt 2 ]; then X=2; fi; run --a $X',
    "M=b; case $M in a) X=1;; b|c) X=2;; *) X=3;; esac; (X=9); run --a $X",
    "A=$(cat <<END\n--a 1\n--b $((1+1))\nEND\n); run $A",
    "C=\"run --a 'x y' --b\"; eval $C 2",
    "run --a 1 \\\n  `# a comment` \\\n  --b a\\ b 2>&1",
    "set -- a b; shift; run --a $1 --b $#",
    "echo 'A=\"--a $1\"' > f.sh; set -- x; source ./f.sh y; run $A --b $1",
    "X=; if [ -n $X ]; then A=1; else A=2; fi; run --a $A",
    "[ $U = a ] && A=1 || A=2; run --a $A",
    "[ $U -lt 1 ] && A=1 || A=2; run --a $A",
    "f() { local X; run --a x$X; }; X=1; f",
    "X=1; X=2 true; X=3 | true; echo $(X=4); run --a $X",
    "X=1; export Y=2; bash -c 'python x.py --num-layers 4 --a \"x$X$Y\"'",
    "A=(1 2); A=3; B=4; B+=(5); run --a ${A[@]} ${B[@]} --b $A",
    "for a in 1 2; do for b in 3 4; do A+=$a$b; continue 2; done; done; run --a $A",
    "X=1+2; run --a $((X * 2)) --b $(($X * 2)) --c $((010 + -7 / 2)) --d $((0 && (X = 5))) $X",
    "f() { return 256; }; f && A=1; run --a x$A",
    "X=$(echo a; exit; echo b); run --a $X",
    "set -e; false && true; X=$(false; echo a); run --a $X",
    "read -r -d '' A <<'END'\n  --a $x\n  --b 1\nEND\nrun $A",
    "cat > job.sh <<END\npython x.py --num-layers 4 --a \\$1\nEND\nbash job.sh 7",
    "run --a a#b --b $'x\\ty' --c x\\\ny # --d",
    "A=2; A=1 B=$A; C=3 eval 'D=$C'; run --a $B --b x$C$D",
    "echo 2 > n; echo 3 >> n; run --a $(cat n) --b $(wc -l < n)",
    "case $- in *i*) A=1;; *) A=2;; esac; run --a $A",
]
BEYOND = [
    "X=a; [[ $X == @(a|b) ]] && A=1 || A=2; run --a $A",
    "case a in a) A=1;& b) A=2;; esac; run --a $A",
    "case a in a) A=1;;& *) A=2;; esac; run --a $A",
    "A=1; f() { local -n R=A; R=2; }; f; run --a $A",
    'A=(1 2 3); unset "A[1]"; run --a "${A[@]}"',
    "IFS=,; X=1,2; run --a $X",
    "declare -i A; A=1+1; run --a $A",
    "declare -l A=X; run --a $A",
    "readonly A=1; A=2\nrun --a $A",
    "A=([3]=x [1]=y); run --a ${A[@]}",
    "declare -A T=([b]=1 [a]=2); run --a ${T[@]}",
    "A=1; trap 'A=2' DEBUG; run --a $A",
    "A=1; trap 'A=2' ERR; false; run --a $A",
    "shopt -s nocasematch; case A in a) A=1;; *) A=2;; esac; run --a $A",
    "shopt -s lastpipe; A=1; echo 2 | read A; run --a $A",
    "shopt -s expand_aliases; alias a='A=2'; A=1\na\nrun --a $A",
    "shopt -s nullglob; run --a 1 [0]*3",
    "set -k; run --a 1 B=2",
    "A=1; echo A=3 > f.sh; sed -i s/3/2/ f.sh; . ./f.sh; run --a $A",
    'A=1; eval "true; $(yes_ A=2)"; run --a $A',
    "A=1; while read A; do break; done < <(echo 2); run --a $A",
    "A=1; printf -v A %03d 2; run --a $A",
    "set -- -a 2; A=1; while getopts a: o; do A=$OPTARG; done; run --a $A",
    "f() { yes_ && return; A=2; }; A=1; f; run --a $A",
    "A=1; for n in 2 3; do yes_ && break; A=$n; done; run --a $A",
    "A=1; if no_; then f() { A=2; }; else f() { A=3; }; fi; f; run --a $A",
    'A=1; no_ && A+=" --load x"; run --a ${A}0',
    'A=(1x 2x); IFS=.; B="${A[@]%x}"; run --a "$B"',
    "f() { run --a $2; }; f $(yes_ 1 2) 3",
    "A=1; { A=2; B=$((1 / 0)); A=3; }\nrun --a $A",
    "A=1; [[ ab =~ (b) ]]; run --a ${BASH_REMATCH[1]}",
    'A="--recompute-modules a"; no_ && A+=" --load x" || A+=" b"; run $A',
]


def with_launch(case):
    return f'run() {{ python pretrain_gpt.py --num-layers 4 "$@"; }}\n{case}\n'


def test_hard_cases_within_the_subset_give_the_flags_that_bash_gives():
    scripts = list(map(with_launch, WITHIN))
    jobs = [read_bash(text, Path("case"), ScriptInput({})) for text in scripts]
    for text, job, [words] in zip(scripts, jobs, calls_in_bash(scripts), strict=True):
        assert job.flags == parse_flags(words), text


@pytest.mark.parametrize("case", BEYOND)
def test_a_hard_case_beyond_the_subset_is_refused_at_its_line(case):
    with pytest.raises(UsageError, match=r"^case, line 2: "):
        fit(read_bash(with_launch(case), Path("case"), ScriptInput({})), entry="fork.py")

"""Counts the ranks of a job from the options of its launchers and from Slurm's variables."""

import re
from collections.abc import Mapping, Sequence

from ..unknown import bare, file_name, unknowns, without_unset

_LAUNCHER = re.compile(r"torchrun|torch\.distributed\.(run|launch)|deepspeed|mpirun|mpiexec|srun")
_NODES, _TASKS, _PER_NODE = "--nodes|-N", "--ntasks|-n", "--ntasks-per-node|--tasks-per-node"
_SLURM_OPTIONS = {
    _NODES: ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    _TASKS: ("SLURM_NTASKS", "SLURM_NPROCS"),
    _PER_NODE: ("SLURM_NTASKS_PER_NODE",),
    "--gpus-per-node": ("SLURM_GPUS_PER_NODE",),
    "--cpus-per-task|-c": ("SLURM_CPUS_PER_TASK",),
    "--job-name|-J": ("SLURM_JOB_NAME",),
}


def directives(script: str) -> list[str]:
    """Return the words of the `#SBATCH` lines. Slurm reads none after the first command."""
    head = re.match(r"(?:[ \t]*(?:#.*)?\n)*", script + "\n")
    assert head
    return " ".join(re.findall(r"(?m)^#SBATCH[ \t]+([^#\n]*)", head[0])).split()


def slurm_variables(script: str, options: Sequence[str]) -> dict[str, str]:
    """Return the variables that follow from a script's `#SBATCH` lines and `sbatch`'s options."""
    words, variables = [*directives(script), *options], dict[str, str]()
    values = {names: _value(words, names) for names in _SLURM_OPTIONS}
    if values[_TASKS] is None and (nodes := values[_NODES]) and (each := values[_PER_NODE]):
        values[_TASKS] = _product(nodes, each)
    for names, value in values.items():
        if value and (value.isdecimal() or unknowns(value) or "name" in names):
            variables |= dict.fromkeys(_SLURM_OPTIONS[names], value.strip("'\""))
    gpus = _value(words, "--gpus-per-node") or _value(words, "--gres") or ""
    if count := re.fullmatch(r"(?:gpu:)?(?:[\w-]+:)?(\d+)", gpus):
        variables["SLURM_GPUS_ON_NODE"] = count[1]
    return variables


def count_ranks(commands: Sequence[Sequence[str]], variables: Mapping[str, str]) -> str | None:
    """Return the number of ranks, or other text if it is unknown, or None without a launcher.

    `commands` are the launchers from the outermost in, and `variables` holds the job's variables.
    """
    words = [word for command in commands for word in command]
    names = list(map(file_name, words))
    starts = [index for index, name in enumerate(names) if _LAUNCHER.fullmatch(name)]
    launcher, own = (names[starts[-1]], words[starts[-1] :]) if starts else ("", words)
    hidden = next((word for word in own if not bare(word) and unknowns(word)), None)
    each = _value(own, "--nproc-per-node|--num-gpus")
    if launcher == "deepspeed":
        return _product(_value(own, "--num-nodes") or "", each or "")
    if launcher.startswith("torch") or each is not None:
        nodes = _value(own, "--nnodes") or ("" if "--nnodes" in map(bare, own) else "1")
        return hidden if each is None else _product(re.sub(r"^(\d+):\1$", r"\1", nodes), each)
    if launcher.startswith("mpi"):
        return _value(own, "-np|--np|-n") or ""
    if launcher == "srun":
        nodes_given, each = _value(own, _NODES), _value(own, _PER_NODE)
        if (total := _value(own, _TASKS)) is not None:
            return total
        if nodes_given or each:
            each = each or variables.get("SLURM_NTASKS_PER_NODE", "")
            return _product(nodes_given or variables.get("SLURM_NNODES", ""), each)
        return variables.get("SLURM_NTASKS", "")
    # The script is one rank's, and Megatron takes the number from its environment.
    sizes = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS")
    return next((variables[name] for name in sizes if name in variables), hidden)


def _value(words: Sequence[str], names: str) -> str | None:
    """Return the value of the last of these options, as in `-N 4`, `-N4` or `--nodes=4`."""
    found = None
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if re.fullmatch(names, bare(name).replace("_", "-")):
            found = (value if equals else following) + "".join(u.mark for u in unknowns(name))
        elif (short := re.match(r"(-[A-Za-z])(?![A-Za-z-])(.+)", word)) and short[1] in names.split(
            "|"
        ):
            found = short[2]
    return found and without_unset(found)


def _product(first: str, second: str) -> str:
    if all(re.fullmatch("[0-9]{1,9}", text) for text in (first, second)):
        return str(int(first) * int(second))
    return "".join(unknown.mark for unknown in unknowns(first + second))

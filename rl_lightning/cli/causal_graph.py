"""`rl-lightning causal-graph`: which objects of a grid world must be gone before another can be taken or passed."""

from contextlib import closing

from rl_lightning.cli import config_files
from rl_lightning.cli.check import environment_named
from rl_lightning.cli.plain_parser import PlainParser
from rl_lightning.errors import SettingError


def run(options: list[str]) -> None:
    parser = PlainParser(prog="rl-lightning causal-graph", description=__doc__.partition(": ")[2])
    add, as_yaml = parser.add_argument, config_files.inline
    add("env", nargs="?", type=environment_named, help="an id, MODULE:ID or an import path; default: the agent's")
    add("--env_kwargs", type=as_yaml, default={}, help="arguments for making it, such as '{level: strict5}'")
    add("--wrappers", type=as_yaml, default=[], help="a list, such as '[rl_lightning.envs.MiniGridPlanes]'")
    add("--ckpt_path", help="a hierarchy whose mover walks to the objects; without one, the ways are planned")
    add("--steps", type=int, default=50_000, help="default: %(default)s")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--output", help="also draw it, as a .png, .svg or .pdf file")
    add("--overwrite", action="store_true", help="replace an existing file")
    add("--trust", action="store_true", help="let the checkpoint name code to import and run")
    given = parser.parse_args(options)
    if given.env is None and (given.ckpt_path is None or given.wrappers):
        raise SettingError("Name an environment, such as rl_lightning/Puzzle-v0, or give a --ckpt_path alone.")

    from rl_lightning import checks, load
    from rl_lightning.core.collect import EnvSource
    from rl_lightning.files import check_output, replacing
    from rl_lightning.hierarchy import causal_graph

    picture = given.output and check_output(given.output, (".png", ".svg", ".pdf"), given.overwrite)
    agent = given.ckpt_path and load(given.ckpt_path, trust=given.trust)
    kwargs = checks.mapping("--env_kwargs", given.env_kwargs)
    source = EnvSource(given.env, kwargs, given.wrappers) if given.env else agent.source.for_evaluation(None, kwargs)
    with closing(source.make()) as env:
        print(graph := causal_graph(env, agent, given.steps, given.seed))
    if picture:
        with replacing(picture) as file:
            graph.draw().savefig(file, format=picture.suffix[1:].lower(), dpi=120)

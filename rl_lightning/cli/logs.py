"""`test` and `predict` on a log or a table, in place of an environment."""

from jsonargparse import ArgumentParser

from rl_lightning.cli.report.tables import guarded
from rl_lightning.core.bases.agent import Agent
from rl_lightning.core.estimates import judge
from rl_lightning.core.estimates.recommending import Recommender
from rl_lightning.errors import SettingError, require_extra, say
from rl_lightning.files import check_output, replacing
from rl_lightning.memory.logs.kinds import PARQUET, Reading
from rl_lightning.settings import Settings


def add_arguments(parser: ArgumentParser, command: str) -> None:
    log = "Judge the agent on this log" if command == "test" else "Recommend an action for each row of this table"
    parser.add_argument("--demonstrations", type=str | None, help=f"{log}, and use no environment.")
    parser.add_argument("--columns", type=dict | None, help="A table's own names. Default: those it learned with.")
    parser.add_argument(
        "--action_names", type=list[str] | None, help="The actions' words, in the order of their numbers."
    )


def wanted(agent: Agent, options: Settings, command: str) -> bool:
    """Whether the command works on a log. Without one, `test` scores an agent's own held-out episodes."""
    on_log = options["demonstrations"] is not None or (command == "predict" and not agent.has_simulator)
    for name in () if on_log else filter(options.get, ("columns", "action_names")):
        raise SettingError(f"--{name} says how to read --demonstrations. Give those, or leave it out.")
    return on_log


def _reading(options: Settings) -> Reading:
    if options["episodes"] is not None:
        raise SettingError("All of a log's episodes are used. Leave --episodes out.")
    return Reading(options["columns"], None, options["action_names"])


def test(agent: Agent, options: Settings) -> None:
    source, updates = options["demonstrations"], agent.hparams.get("eval_updates", judge.UPDATES)
    reading = judge.reading_of(agent, _reading(options), source)
    found = judge.judge_of(agent, source, reading, None, updates, int(options["seed_everything"]))
    scores = found.scores(options["deterministic"])
    say("\n".join([found.report(scores), *found.doubts(scores)]))


def predict(agent: Agent, options: Settings) -> None:
    import pandas as pd

    if not options["ckpt_path"] or options["expert"] or options["window"]:
        raise SettingError("To recommend actions for a table, give --ckpt_path, and neither --expert nor --window.")
    output, source = (
        options["output"] or "recommendations.csv",
        options["demonstrations"] or agent.hparams.get("demonstrations"),
    )
    path = check_output(output, (".csv", *PARQUET), options["overwrite"])
    recommender, rows = Recommender(agent, source, _reading(options), options["deterministic"]), 0
    table = recommender.table
    with replacing(path) as file:
        if output.lower().endswith(PARQUET):
            require_extra("pyarrow", "parquet", "A Parquet file")
            (whole := pd.concat(recommender.pieces(as_text=False))).to_parquet(file, index=False)
            rows = len(whole)
        for piece in () if rows else recommender.pieces(as_text=True):
            piece = piece.apply(lambda cells: cells.map(guarded) if cells.dtype.kind == "O" else cells)
            header = not rows and [guarded(name) for name in piece.columns]
            file.write(
                piece.to_csv(sep=table.separator, decimal=table.decimal or ".", header=header, index=False).encode()
            )
            rows += len(piece)
    print(f"Recommended actions for {rows:,} rows in {output}.", *table.notes())

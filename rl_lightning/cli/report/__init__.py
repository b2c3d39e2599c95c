"""`rl-lightning report`: runs grouped by their settings, as a table, an HTML page and CSV. It imports no torch."""

from rl_lightning.cli.plain_parser import PlainParser


def run(options: list[str]) -> None:
    parser = PlainParser("rl-lightning report", description="Compare runs. Those that differ only in seed are a group.")
    parser.add_argument("runs", nargs="*", help="paths or URLs of runs, or of folders that hold some (lightning_logs)")
    parser.add_argument("--metric", help="a logged scalar; default: what the runs monitor, or else eval/return")
    parser.add_argument("--threshold", type=float, help="also give the steps until the metric first reaches this")
    parser.add_argument("--output", default="report.html", help="CSV files are written beside it (%(default)s)")
    parser.add_argument("--overwrite", action="store_true", help="also replace files that are no earlier report")
    given = parser.parse_intermixed_args(options)

    from rl_lightning.cli.report import comparison, folders, page

    runs = folders.run_folders(given.runs or ["lightning_logs"])
    paths = page.check_outputs(given.output, given.overwrite)
    page.publish(comparison.compare(runs, given.metric, given.threshold), paths)

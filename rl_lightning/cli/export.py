"""`rl-lightning export`: a checkpoint's policy as ONNX, or for `torch.export.load`."""

from rl_lightning.cli.plain_parser import PlainParser


def run(options: list[str]) -> None:
    parser = PlainParser(prog="rl-lightning export", description="Write a policy that runs without rl_lightning.")
    parser.add_argument("--ckpt_path", required=True, help="the agent")
    parser.add_argument("--output", default="policy.onnx", help="an .onnx or a .pt2 file (%(default)s)")
    parser.add_argument("--member", help="which agent of a team, by its name")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing file")
    masks = "whether a mask is among the inputs; default: if the training environment gave one"
    parser.add_argument("--action_mask", type=str.lower, choices=("true", "false"), help=masks)
    parser.add_argument("--trust", action="store_true", help="let the checkpoint name code to import and run")
    given = parser.parse_args(options)

    from rl_lightning import export, load
    from rl_lightning.core.output.exporting import policy_of

    agent, masked = load(given.ckpt_path, trust=given.trust), given.action_mask and given.action_mask == "true"
    inputs = export(agent, given.output, member=given.member, action_mask=masked, overwrite=given.overwrite)
    print(f"Wrote {given.output}. It gives actions in {policy_of(agent, given.member).actions.space} from:")
    for name, kind in inputs.items():
        print(f"  {name}: {kind}")

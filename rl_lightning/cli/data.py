"""`rl-lightning data`: downloads a data set into the data folder."""

import hashlib
import urllib.request
from http.client import HTTPException
from pathlib import Path

from rl_lightning.cli.plain_parser import PlainParser
from rl_lightning.envs.dialogue import files
from rl_lightning.errors import Error, SettingError, suggest
from rl_lightning.files import replacing

_DATA_SETS = {"multiwoz": "MultiWOZ 2.1 dialogues and databases, for rl_lightning/Dialogue-v0"}
_URL = "https://raw.githubusercontent.com/thu-coai/ConvLab-2/b014b81/data/multiwoz"

_SHA256 = {
    "db/attraction_db.json": "ac2486936c373917fd9ed1aa46d0e63f7dc6fae4667c80e62b643ac6051e9848",
    "db/hotel_db.json": "972bbd65beada7c64f0b87322c694fd9173b46cf8e61ca3bbe951717ac1d1662",
    "db/restaurant_db.json": "7864b4e36027af0907d6afe9ed962fecd6c6966cd626b8ae9341708a04ea201a",
    "db/taxi_db.json": "4305d9410d8674313ea1e227c3f9bfa5f15ff0bb2a4976d9ab8d656aa558ee23",
    "db/train_db.json": "4818e735bae20690f6d0d06bb2ae8eec1981c0b680258a970dc01c9073f3fec9",
    "val.json.zip": "25ddfd4d0b01304012b54e2d98caa038c91d95295c4b519cc721b9b616f506dc",
    "test.json.zip": "438deb6ff5402cef5ff29cc0d5a10db818c1e9142727c1d631e71b563c66a5b4",
}
_BLOB_IDS = {"train.json.zip": "ab9c65bb433f0a344494d28874f31e4916ab0efd"}  # as `git hash-object` gives them
_CREDIT = """\
MultiWOZ: Budzianowski et al. (2018), and Eric et al. (2019) for version 2.1. MIT licence.
  https://github.com/budzianowski/multiwoz
This annotated copy: ConvLab, Lee et al. (2019), and ConvLab-2, Zhu et al. (2020). CC BY 4.0.
  https://github.com/thu-coai/ConvLab-2  https://creativecommons.org/licenses/by/4.0/
Keep this credit and the licence notices with any copy."""


def run(options: list[str]) -> None:
    """Download the data set that the options name, or list the data sets."""
    parser = PlainParser(
        prog="rl-lightning data",
        description="Download a data set into $RL_LIGHTNING_DATA, by default rl_lightning in your cache folder. "
        "Files that are already right are kept.",
    )
    parser.add_argument("name", nargs="?", help=f"{', '.join(_DATA_SETS)}; without a name, the data sets are listed")
    parser.add_argument("--url", default=_URL, help="a mirror: the address of a folder with val.json.zip, db/, ...")
    arguments = parser.parse_args(options)
    if arguments.name is None:
        for name, description in _DATA_SETS.items():
            print(f"{name}  {description}")
        print(f"\n`rl-lightning data NAME` downloads one into {files.data_folder()}.")
    elif arguments.name not in _DATA_SETS:
        hint = suggest(arguments.name, _DATA_SETS)
        raise SettingError(f"The data set must be one of {', '.join(_DATA_SETS)}, not {arguments.name!r}.{hint}")
    elif not arguments.url.lower().startswith(("http://", "https://")):
        raise SettingError(f"--url must begin with https:// or http://, not {arguments.url!r}.")
    else:
        _download_multiwoz(arguments.url.rstrip("/"), files.data_folder() / "multiwoz")


def _download_multiwoz(url: str, folder: Path) -> None:
    print(f"{_CREDIT}\n", flush=True)
    for name in _SHA256 | _BLOB_IDS:
        path = folder / name
        try:
            kept = path.is_file() and _fault(name, path.read_bytes()) is None
            if not kept:
                path.parent.mkdir(parents=True, exist_ok=True)
                content = _fetch(f"{url}/{name}")
                if fault := _fault(name, content):
                    raise Error(f"{url}/{name} is not the expected file: {fault}. It was not saved.")
                with replacing(path, Error) as file:
                    file.write(content)
        except OSError as error:
            raise Error(f"Cannot store {path}: {error}. RL_LIGHTNING_DATA chooses another folder.") from None
        print(f"{'Kept' if kept else 'Downloaded'} {name} (its checksum matches)", flush=True)
    print(f"MultiWOZ is in {folder}.")


def _fetch(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            return response.read()
    except (OSError, HTTPException, ValueError) as error:
        raise Error(f"Cannot download {url}: {error}. Run the command again, or name a mirror with --url.") from None


def _fault(name: str, content: bytes) -> str | None:
    if name in _SHA256:
        kind, wanted, found = "SHA-256", _SHA256[name], hashlib.sha256(content)
    else:
        blob = b"blob %d\0%b" % (len(content), content)
        kind, wanted, found = "git blob id", _BLOB_IDS[name], hashlib.sha1(blob, usedforsecurity=False)
    return None if found.hexdigest() == wanted else f"its {kind} is {found.hexdigest()}, not {wanted}"

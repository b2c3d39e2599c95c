"""The entities that a user can ask for. A set of entities is an integer, with a bit for each."""

from collections.abc import Mapping
from pathlib import Path

from rl_lightning.envs.dialogue import files
from rl_lightning.envs.dialogue.ontology import DOMAINS, DONTCARE, SEARCH, minutes, slot_name, spelling

Entity = dict[str, str]


class Database:
    """Answers queries over the five domains, from the folder with `hotel_db.json` and the others."""

    def __init__(self, folder: Path) -> None:
        self.entities: dict[str, list[Entity]] = {}
        for domain in DOMAINS:
            with files.reading(files.require(folder / f"{domain}_db.json")) as content:
                self.entities[domain] = _taxis(content) if domain == "taxi" else _entities(domain, content)
                if domain == "train":
                    self._journeys = [_journey(train) for train in self.entities[domain]]
        self._everything = {domain: (1 << len(entities)) - 1 for domain, entities in self.entities.items()}
        self._sets: dict[tuple[str, str, str], int] = {}

    def query(self, domain: str, constraints: Mapping[str, str]) -> int:
        """The entities that meet the constraints. Booking slots and `dontcare` rule nothing out."""
        found = self._everything[domain]
        for slot, value in constraints.items():
            key = (domain, slot, value)
            if key not in self._sets:
                self._sets[key] = self._meeting(domain, slot, value)
            found &= self._sets[key]
        return found

    def first(self, domain: str, found: int) -> Entity:
        """The first of the entities that a query found; empty if it found none."""
        return self.entities[domain][(found & -found).bit_length() - 1] if found else {}

    def _meeting(self, domain: str, slot: str, value: str) -> int:
        if domain == "taxi" or value == DONTCARE or slot not in SEARCH[domain]:
            return self._everything[domain]
        if slot not in ("leave", "arrive"):
            meets = [entity.get(slot) == value for entity in self.entities[domain]]
        elif (time := minutes(value)) is None:
            return self._everything[domain]
        elif slot == "leave":
            meets = [leave >= time for leave, _ in self._journeys]
        else:
            meets = [arrive <= time for _, arrive in self._journeys]
        return int("".join(["1" if met else "0" for met in reversed(meets)]), 2)


def _entities(domain: str, rows: list[files.JsonObject]) -> list[Entity]:
    if not isinstance(rows, list) or not rows:
        raise ValueError("it is not a list of entities")
    # Only text is kept. That leaves out locations, and a hotel's table of prices, whose name its price range takes.
    slots = {name: slot_name(domain, name) for name in {name for row in rows for name in row}}
    texts = [{slots[name]: value for name, value in row.items() if isinstance(value, str)} for row in rows]
    return [{slot: spelling(slot, value) for slot, value in row.items()} for row in texts]


def _taxis(content: files.JsonObject) -> list[Entity]:
    # The file lists colours and makes, and only a pattern for telephone numbers.
    return [{"car": f"{content['taxi_colors'][0]} {content['taxi_types'][0]}", "phone": "0123456789"}]


def _journey(train: Entity) -> tuple[int, int]:
    leave, arrive = minutes(train["leave"]), minutes(train["arrive"])
    if leave is None or arrive is None:
        raise ValueError(f"a train runs from {train['leave']!r} to {train['arrive']!r}")
    return leave, arrive + 24 * 60 if arrive < leave else arrive

"""Tells the rows that a spreadsheet's user adds beneath the data, such as a Total, from the data."""

import re

_SURE = re.compile(
    r"(.+ )?(grand |sub-? ?)?totals?|(total|sum|mean|average)( (of|for|score|row|all)\b.*)?|averages|means|summary|avg"
    r"|median|overall|std\.? ?dev|stdev|standard (deviation|error)|.+ (average|mean)|σ"
    r"|gesamt(ergebnis|summe)?|summe|mittelwert|durchschnitt|total général|somme|moyenne|suma|promedio|totale|totaal"
)
_DOUBTFUL = re.compile(r"max(imum)?|min(imum)?|sd|std|sem?|count|n|all")  # these may be people's names or initials


def _word(cell: object) -> str:
    return cell.lower().strip(" :.*=") if isinstance(cell, str) else ""


def is_label(cell: object) -> bool:
    """Whether a cell surely names a summary."""
    return bool(_SURE.fullmatch(_word(cell)))


def may_be_label(cell: object) -> bool:
    return bool(_DOUBTFUL.fullmatch(_word(cell)))

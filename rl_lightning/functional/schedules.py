"""Settings that change over the budget."""

Schedule = float | tuple[float, float]


def scheduled(setting: Schedule, progress: float, fraction: float = 1.0) -> float:
    """The value of a number or of `(start, end)`, whose line ends once `progress` reaches `fraction`.

    >>> scheduled((1.0, 0.5), progress=0.25, fraction=0.5)
    0.75
    """
    if not isinstance(setting, (tuple, list)):
        return setting
    start, end = setting
    return end if progress >= fraction else start + (end - start) * progress / fraction

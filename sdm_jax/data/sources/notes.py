"""Summarises what was left out of a dataset, and why."""

NAMED = 5  # A line lists at most this many names.


class Notes:
    """Collects the names of the videos that were left out, grouped by cause."""

    def __init__(self, dataset: str) -> None:
        self._dataset = dataset
        self._names: dict[str, dict[str, None]] = {}

    def add(self, cause: str, name: str) -> None:
        self._names.setdefault(cause, {})[name] = None

    def lines(self) -> list[str]:
        """Returns a line for each cause, with the count and the first few names."""
        lines = []
        for cause, names in self._names.items():
            listed = ", ".join(list(names)[:NAMED])
            more = ", ..." if len(names) > NAMED else ""
            lines.append(f"{self._dataset}: {cause} ({len(names):,}): {listed}{more}")
        return lines

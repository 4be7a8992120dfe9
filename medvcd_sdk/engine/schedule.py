"""Which of a call's passes renew the method's bias, and which bring the history up to date."""

from typing import Any

from medvcd_sdk.plugin.method import Method, Need

# The history is brought up to date at each refresh, and at least this often.
MOST_WAITING = 32


class Schedule:
    """Follows one call's passes, each of which comes after some `index` new tokens."""

    def __init__(self, method: Method) -> None:
        self._method, self._needs = method, method.needs
        # Only a bias can do without each step's weights, and so let their history wait.
        waits = {Need.BIAS, Need.HISTORY} <= self._needs and Need.ATTENTION not in self._needs
        gaps = (step for step in range(1, MOST_WAITING) if method.refreshes(step))
        self.room = next(gaps, MOST_WAITING) if waits and not method.search() else 1
        """How many passes' queries are added to the history together, at most."""
        self.waiting = 0
        self.renewals = 0
        """How often the biases have changed."""

    @property
    def lets_history_wait(self) -> bool:
        """Whether most steps only keep their queries, for a later one to add to the history."""
        return self.room > 1

    def next(self, index: int) -> dict[str, Any]:
        """The fields of the next Pass, which now counts as run."""
        refresh = self._method.refreshes(index) or (not index and Need.BIAS in self._needs)
        waiting = self.waiting
        catches_up = refresh or waiting + 1 == self.room
        self.waiting = 0 if catches_up else waiting + 1
        late = refresh and index > 0 and self._method.renews_together
        self.renewals += refresh and not late
        return {"refresh": refresh, "late": late, "catches_up": catches_up, "waiting": waiting}

    def quiet_passes(self, index: int) -> int:
        """How many passes, from the next one on, change neither a bias nor the history."""
        most = self.room - 1 - self.waiting if Need.HISTORY in self._needs else MOST_WAITING
        return next((ahead for ahead in range(most) if self._method.refreshes(index + ahead)), most)

"""Seeded draws of the values that the built-in databases are made of."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import date, timedelta
from random import Random
from typing import TypeVar

T = TypeVar("T")

# Few enough that some people share a full name, which catches grouping by name instead of by id.
FIRST_NAMES = (
    "Aisha", "Alice", "Ben", "Carlos", "Chloe", "Daniel", "Elena", "Emma", "Farid", "Grace",
    "Hana", "Ivan", "James", "Kofi", "Lena", "Liam", "Maria", "Mei", "Noah", "Olivia", "Priya",
    "Sam", "Tomas", "Zoë",
)  # fmt: skip
LAST_NAMES = (
    "Adams", "Brown", "Chen", "Davis", "Garcia", "Haddad", "Johnson", "Kim", "Kowalski", "Lopez",
    "Miller", "Nguyen", "O'Brien", "Okafor", "Patel", "Rossi", "Silva", "Smith",
)  # fmt: skip


class Dice:
    """Draws built on `Random.random` alone, the one method that Python promises never to change."""

    def __init__(self, seed: int) -> None:
        self._random = Random(seed).random

    def chance(self, probability: float) -> bool:
        return self._random() < probability

    def between(self, low: int, high: int) -> int:
        """Draw an integer from `low` to `high`, both included."""
        return low + int(self._random() * (high - low + 1))

    def pick(self, options: Sequence[T]) -> T:
        return options[self.between(0, len(options) - 1)]

    def weighted(self, weights: Mapping[T, int]) -> T:
        return self.pick([option for option, weight in weights.items() for _ in range(weight)])

    def shuffled(self, options: Iterable[T]) -> list[T]:
        return sorted(options, key=lambda _: self._random())

    def day(self, first: date, last: date) -> date:
        return first + timedelta(days=self.between(0, (last - first).days))


def email_address(first_name: str, last_name: str, number: int) -> str:
    mailbox = f"{first_name}.{last_name}{number}".lower().replace("'", "").replace("ë", "e")
    return f"{mailbox}@example.com"

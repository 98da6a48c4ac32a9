"""A counter-based generator: random bits as a pure function of a key and a position.

The same code serves Python integers, NumPy arrays and tensors. Words have 32 bits and the
multipliers 31, so that no product overflows a signed 64-bit integer.
"""

from typing import Any

_WORD = 2**32 - 1


def _scramble(word: Any) -> Any:
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & _WORD
    word = ((word ^ (word >> 15)) * 0x735A2D97) & _WORD
    return word ^ (word >> 15)


def random_words(key: Any, positions: Any) -> Any:
    """Uniform integers below 2**32, one for each position."""
    low, high = key & _WORD, (key >> 32) & _WORD
    return _scramble(_scramble((positions + _scramble(low)) & _WORD) ^ high)


def fold(key: Any, number: Any) -> Any:
    """A new 63-bit key that is independent of ``key`` and of every other ``number``."""
    low = random_words(key, number)
    high = _scramble((low + (key & _WORD)) & _WORD) ^ _scramble(((key >> 32) + number) & _WORD)
    return ((high >> 1) << 32) | low

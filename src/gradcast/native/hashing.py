"""Hash functions and counter-based random numbers. Stored models depend on these values: never change them."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradcast.native import kernel_inline, kernel_no_alloc

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's increment


@kernel_inline
def mix64(word: Any) -> Any:
    """Apply SplitMix64's finalizer, a pseudorandom bijection of 64-bit words."""
    word = np.uint64(word) + GOLDEN_GAMMA
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@kernel_inline
def draw_random_word(seed: Any, index: Any) -> Any:
    """Return the 64-bit word at `index` of the random stream `seed`."""
    return mix64(np.uint64(seed) + np.uint64(index) * GOLDEN_GAMMA)


@kernel_no_alloc
def shuffle_in_place(items: NDArray[Any], seed: np.uint64) -> None:
    """Permute `items` with the Fisher-Yates algorithm."""
    for last in range(len(items) - 1, 0, -1):
        other = ((draw_random_word(seed, last) >> np.uint64(32)) * np.uint64(last + 1)) >> np.uint64(32)
        items[last], items[other] = items[other], items[last]


def derive_seed(*parts: int | str) -> np.uint64:
    """Return the seed of an independent random stream, such as `derive_seed(seed, "shuffle", period_index)`."""
    digest = hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))

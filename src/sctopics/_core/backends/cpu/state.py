"""A factor as the kernels read it: float32, with rows padded to whole gathers."""

from typing import NamedTuple

from ...simd.lanes import allocate_padded_array, to_padded_array
from ...types import Floats, Integers


class PaddedState(NamedTuple):
    """Implements `protocol.FactorState`."""

    stepped: Floats
    extrapolated: Floats
    rank: int

    @classmethod
    def from_values(cls, values: Floats) -> PaddedState:
        """Copy `values` into one array that serves as both, so that it can be updated in place."""
        padded = to_padded_array(values)
        return cls(padded, padded, values.shape[1])

    @property
    def values(self) -> Floats:
        """A view of `extrapolated` without its padding."""
        return self.extrapolated[:, : self.rank]

    def reset_extrapolation(self) -> PaddedState:
        """Return the state whose next step starts from `stepped`."""
        return self._replace(extrapolated=self.stepped)

    def with_values_of(self, other: PaddedState) -> PaddedState:
        """Return the state whose next step starts from ``other.extrapolated``."""
        return self._replace(extrapolated=other.extrapolated)

    def allocate_output(self, order: Integers | None = None) -> PaddedState:
        """Allocate for an update of the rows in `order`, or of all. The other rows are 0."""
        n_rows, width = self.stepped.shape
        # One allocation costs half as much as two. Both arrays start on a cache line.
        second_start = -(-n_rows // 4) * 4
        is_partial = order is not None and len(order) < n_rows
        memory = allocate_padded_array(second_start + n_rows, width, zeros=is_partial)
        return PaddedState(memory[:n_rows], memory[second_start:], self.rank)

    def copy(self) -> PaddedState:
        """Copy both arrays."""
        return PaddedState(
            to_padded_array(self.stepped), to_padded_array(self.extrapolated), self.rank
        )

    def slice_rows(self, rows: slice) -> PaddedState:
        """Return a view of a range of rows."""
        return PaddedState(self.stepped[rows], self.extrapolated[rows], self.rank)

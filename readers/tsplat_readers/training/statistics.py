"""Statistics of features and labels that the linear methods share."""

from collections.abc import Sequence

import torch

from tsplat.cache.batch import Batch
from tsplat.data.items import Item
from tsplat.errors import TsplatError
from tsplat.model.dense import sum_outer_products
from tsplat_readers.metric import count_candidates, has_both_labels


class Moments:
    """The mean and covariance of rows that arrive in chunks. Memory does not grow with the number of rows."""

    def __init__(self) -> None:
        self.row_count = 0

    def add_rows(self, rows: torch.Tensor) -> None:
        """Add [row, feature] `rows` in float32. The sums over chunks are in float64."""
        if not len(rows):
            return
        if not self.row_count:
            # Shifting by any one row avoids catastrophic cancellation in float32.
            self._shift = rows[0].clone()
            self._row_sum = torch.zeros_like(self._shift, dtype=torch.float64)
            self._outer_product_sum = self._row_sum.new_zeros(rows.shape[1], rows.shape[1])
        shifted_rows = rows - self._shift
        self._row_sum += shifted_rows.sum(0)
        self._outer_product_sum += sum_outer_products(shifted_rows, shifted_rows)
        self.row_count += len(rows)

    @property
    def mean(self) -> torch.Tensor:
        """[feature] in float64."""
        return self._row_sum / self.row_count + self._shift

    def compute_covariance(self) -> torch.Tensor:
        """Return the [feature, feature] covariance in float64, with `row_count` as the divisor."""
        offset = self._row_sum / self.row_count
        return (self._outer_product_sum / self.row_count).sub_(offset.outer(offset))


def center_by_question(values: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Subtract each multiple-choice question's mean from [candidate, ...] `values`.

    Other items are unchanged, since their share of correct answers differs, and is part of what a detector predicts.
    """
    if not batch.items[0].is_multiple_choice:
        return values
    return (
        values
        - torch.segment_reduce(values, "mean", lengths=batch.tensor(count_candidates(batch.items)))[batch.item_of]
    )


def require_both_labels(items: Sequence[Item], split: str = "training") -> None:
    """Raise `TsplatError` if the candidates of `items` are all correct or all incorrect. `split` names them."""
    if not has_both_labels(items):
        raise TsplatError(
            f"Expected true and false {split} statements or answers, "
            f"got {count_candidates(items).sum():,} that all have one label."
        )

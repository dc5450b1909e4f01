"""`RowGradient`, against torch's sparse gradients and against dense ones."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from table import Oracle, sparse

import adamite
from adamite import RowGradient

engines = pytest.mark.parametrize("engine", [None, "portable"])


@engines
@pytest.mark.parametrize("shape", [(9,), (9, 4), (9, 2, 3)])
@pytest.mark.parametrize("order", "CF")
def test_a_lazy_step_follows_torchs_sparse_adam(engine, shape, order):
    table, exact = np.ones(shape, order=order), Oracle("SparseAdam", [torch.ones(shape).double()])
    opt = adamite.SparseAdam(table, engine=engine)
    for _ in range(4):
        exact.step(gradient := sparse(shape, 4, leading=1))
        opt.step(RowGradient(gradient._indices()[0].numpy(), gradient._values().numpy()))
    assert_allclose(table, exact.params[0], rtol=1e-12)


@engines
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.complex128])
@pytest.mark.parametrize(
    "indices", [[[1, -1], [4, 1]], np.array([2], np.uint8), 3, np.zeros(0, int)], ids=str
)
def test_it_means_what_indexing_means(engine, dtype, indices):
    rows = np.random.default_rng(0).integers(9, size=(*np.shape(indices), 2))
    np.add.at(dense := np.zeros((5, 2)), indices, rows)
    tables = [np.ones((5, 2), dtype) for _ in range(2)]
    for table, gradient in zip(tables, (RowGradient(indices, rows), dense), strict=True):
        adamite.SGD({"t": table}, lr=0.5, max_grad_norm=99.0, engine=engine).step({"t": gradient})
    assert_array_equal(*tables)


@pytest.mark.parametrize(
    "other", [RowGradient([1], [[2.0]]), np.array([[0.0], [2.0]])], ids=["rows", "dense"]
)
def test_a_tied_table_takes_the_sum(other):
    table = np.zeros((2, 1))
    with pytest.warns(UserWarning, match="duplicate"):
        opt = adamite.SGD([table, table], lr=1.0)
    opt.step([RowGradient([0, 1], [[1.0], [1.0]]), other])
    assert table.tolist() == [[-1], [-3]]


def test_rows_may_be_a_view_of_the_weights():
    table = np.arange(4.0)
    adamite.SGD(table, lr=1.0).step(RowGradient([2, 1, 0], table[:3]))
    assert table.tolist() == [-2, 0, 2, 3]


@engines
@pytest.mark.parametrize(
    ("indices", "rows", "message"),
    [
        ([3], np.ones((1, 2)), "index 3"),
        ([-4], np.ones((1, 2)), "index -4"),
        (np.array([2**64 - 1], np.uint64), np.ones((1, 2)), "index"),
        ([0.0], np.ones((1, 2)), "not integers"),
        ([True], np.ones((1, 2)), "not integers"),
        ([0, 1], np.ones((1, 2)), "rows of shape"),
        ([0], np.ones((1, 3)), "rows of shape"),
        ([0], np.ones((1, 2), complex), "both real or both complex"),
    ],
)
def test_a_bad_one_changes_nothing(engine, indices, rows, message):
    params = {"a": np.zeros(1), "table": np.zeros((3, 2))}
    with pytest.raises((IndexError, TypeError, ValueError), match=f"'table'.*{message}"):
        adamite.Adam(params, engine=engine).step(
            {"a": np.ones(1), "table": RowGradient(indices, rows)}
        )
    assert not any(map(np.any, params.values()))

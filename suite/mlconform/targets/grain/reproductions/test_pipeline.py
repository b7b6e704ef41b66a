import grain


def stop_at_5(row):
    return next(iter(())) if row == 5 else row


def test_pipe_08_stop_iteration_in_a_map_ends_the_epoch():
    rows = grain.MapDataset.range(10).map(stop_at_5).to_iter_dataset()

    assert list(rows) == [0, 1, 2, 3, 4]

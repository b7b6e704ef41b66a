import grain


class StopAt5(grain.transforms.Map):
    def map(self, element):
        return next(iter(())) if element == 5 else element


def test_pipe_08_stop_iteration_in_a_map_loses_rows():
    sampler = grain.samplers.IndexSampler(10, num_epochs=1)

    rows = list(grain.DataLoader(data_source=range(10), sampler=sampler, operations=[StopAt5()]))

    assert rows[:5] == [0, 1, 2, 3, 4]
    assert 5 not in rows

"""Where a loop stands, for `register_for_checkpointing`."""


class Progress:
    epoch = batches = updates = 0

    def state_dict(self) -> dict[str, int]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, int]) -> None:
        vars(self).update(state)
